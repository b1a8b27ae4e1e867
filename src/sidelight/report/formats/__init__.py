"""Results for terminals and for other tools."""
