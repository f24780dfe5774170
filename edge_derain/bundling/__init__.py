"""Target profiles, and assembling a verified bundle."""
