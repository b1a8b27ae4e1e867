"""The samplers under audit, and the observers of one sampling step."""
