"""Estimation of rain-free ground truth from fixed-camera footage, with NumPy and OpenCV."""
