"""One backend for each inference runtime, and backend selection."""
