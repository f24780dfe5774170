"""The workstation commands: argument parsing and printing, nothing else."""
