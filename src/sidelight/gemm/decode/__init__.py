"""From events to matrix products."""
