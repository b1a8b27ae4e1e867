"""Reads capture files into traces."""
