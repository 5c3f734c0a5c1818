"""The layouts of stable-worldmodel: flat HDF5, folders and Lance."""
