"""Generators of synthetic rain, drops, scenes and camera effects."""
