"""The builtin engine: a small server with real speculative decoding and a prefix cache."""
