"""Evaluation of predicted uncertainty against observed errors. NumPy only."""
