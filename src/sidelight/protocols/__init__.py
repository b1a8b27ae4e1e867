"""The wire APIs, for the audit and the proxy alike."""
