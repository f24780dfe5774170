"""The commands that a bundle carries: argument parsing and printing, nothing else."""
