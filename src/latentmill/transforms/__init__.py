"""What happens to frames between the source and the model."""
