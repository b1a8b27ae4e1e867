"""The draft oracle: recovering a planted canary from latency."""
