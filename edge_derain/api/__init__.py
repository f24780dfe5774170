"""The public functions: one for each command. The commands only parse, call and print."""
