"""The network architectures and the encoding of their inputs and outputs."""
