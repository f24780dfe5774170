"""Inference: loading a bundle and running its models on frames and streams."""
