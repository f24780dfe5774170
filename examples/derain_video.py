"""Derain raw RGB frames from standard input with ONNX Runtime. See docs/integration.md."""

import itertools
import os
import sys

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read at import
import onnxruntime

session = onnxruntime.InferenceSession(sys.argv[1])  # standalone/video.onnx
frame, state = (np.zeros(tensor.shape, np.uint8) for tensor in session.get_inputs())
for index in itertools.count():
    # At the end of the input the last frame runs again, which returns its result.
    byte_count = sys.stdin.buffer.readinto(frame)
    if 0 < byte_count < frame.nbytes:
        sys.exit(f"Incomplete frame: {byte_count} of {frame.nbytes} bytes. Check the frame size.")
    image, sigma, state = session.run(None, {"frame": frame, "state": state})
    if index > 0:  # each call returns the previous call's frame
        sys.stdout.buffer.write(image)
    if not byte_count:
        break
