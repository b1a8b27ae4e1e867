"""From events to frames of one size on a fixed clock."""
