"""Everything that runs on the device: Python 3.8, NumPy, OpenCV and one inference runtime."""
