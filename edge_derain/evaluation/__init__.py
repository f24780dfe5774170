"""Scoring models and artifacts on pairs, and recalibrating their uncertainty."""
