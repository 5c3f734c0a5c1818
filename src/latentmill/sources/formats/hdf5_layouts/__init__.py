"""Robot datasets with an HDF5 file or group for each episode."""
