"""The implementation of `run`: job planning, the image and video pipelines, and outputs."""
