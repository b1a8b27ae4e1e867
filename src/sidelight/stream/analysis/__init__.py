"""Pure analyses of recorded streams."""
