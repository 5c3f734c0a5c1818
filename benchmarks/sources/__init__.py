"""Reading each source format, from a disk or a distant bucket."""
