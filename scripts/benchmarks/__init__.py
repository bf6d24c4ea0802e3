"""One module of benchmark sections for each use."""
