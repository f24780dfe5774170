"""The quantized graph that every artifact is written from, and its simulation."""
