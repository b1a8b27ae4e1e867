"""Matrix products as identical tiles."""
