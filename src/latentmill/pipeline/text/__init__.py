"""Text embeddings: finding which tasks are new, and encoding them after the frames."""
