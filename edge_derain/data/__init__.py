"""Training data: sources, crops and synthetic rain."""
