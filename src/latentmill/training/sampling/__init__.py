"""Epochs, the order of their windows, and a sampler that resumes."""
