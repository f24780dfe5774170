"""Reading and writing images, video files and streams."""
