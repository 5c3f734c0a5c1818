"""Replay buffers: Zarr, zipped Zarr, Dreamer and DrQ."""
