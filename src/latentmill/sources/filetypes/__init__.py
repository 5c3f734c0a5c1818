"""One module for each kind of file: HDF5, Zarr, video, pictures, tables."""
