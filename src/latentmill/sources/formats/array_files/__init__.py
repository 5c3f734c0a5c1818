"""Folders of NumPy arrays, PyTorch tensors and pictures."""
