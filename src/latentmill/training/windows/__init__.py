"""Which windows there are, and how their stored rows are read."""
