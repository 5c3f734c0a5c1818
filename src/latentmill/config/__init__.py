"""Internal. The job: its model, and reading it from a file."""
