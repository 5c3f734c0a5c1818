"""The suffixes of each kind of file that a source can hold."""

VIDEOS = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi")
PICTURES = (".png", ".jpg", ".jpeg")
ARRAYS = (".npy", ".npz", ".pt")
PICKLES = (".pkl", ".pickle")
CAPTION = ".txt"
HDF5 = (".h5", ".hdf5", ".hdf")
SIDE_FILES = (".json", ".jsonl", ".csv", ".parquet", ".npy", ".npz", *HDF5)
COLUMN_DATA = (*SIDE_FILES, ".pt", ".pth", ".pkl", ".txt", ".tsv")  # may hold columns, whether or not we can read them
