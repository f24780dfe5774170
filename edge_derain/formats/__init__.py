"""One writer for each artifact format, all from the same graph."""
