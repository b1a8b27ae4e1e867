"""Asks an endpoint, and records what it writes and when."""
