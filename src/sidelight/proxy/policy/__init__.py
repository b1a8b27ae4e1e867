"""Which requests may pass, and what they may ask of the engine."""
