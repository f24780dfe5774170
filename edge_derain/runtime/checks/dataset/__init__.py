"""Finding and reading rainy/clean pairs."""
