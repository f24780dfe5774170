"""The checkpoint format and the weights that ship with the package."""
