"""What users give Sidelight to open, and what it saves for them."""
