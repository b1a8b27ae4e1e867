"""From an observed series of sizes to a place in an index."""
