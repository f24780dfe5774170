"""Video deraining: frame history, motion alignment and rain detection."""
