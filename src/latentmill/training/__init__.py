"""Windows of latents and actions for a PyTorch training loop."""
