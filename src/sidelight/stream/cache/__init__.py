"""Finds the caches behind an endpoint: how long a prompt must be, and how often it is sent."""
