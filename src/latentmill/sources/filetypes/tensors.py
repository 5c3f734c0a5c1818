"""Open a PyTorch file that holds one tensor, so that its rows are read on demand."""

import pickle
import zipfile
from contextlib import suppress
from functools import partial

from latentmill.core.errors import EpisodeError
from latentmill.core.uris import FileInfo
from latentmill.filesystems import open_file
from latentmill.sources.damage import explained
from latentmill.sources.filetypes.arrays import Array, Stored, flatten, is_ragged, load, read_torch
from latentmill.sources.limits import check_expansion


def read_tensor(info: FileInfo, trust_pickle: bool) -> Array:
    with explained(info):
        if (stored := _in_place(info)) is not None:
            return stored
    content = flatten(read_torch(info, trust_pickle))
    if list(content) != [""] or is_ragged(content[""]):
        raise EpisodeError(f"{info.uri} does not hold a single tensor. Save one tensor in it.")
    check_expansion(load(content[""]).nbytes, info.uri, info.size)
    return content[""]


def _in_place(info: FileInfo) -> Stored | None:
    """None unless the file is a zip whose one storage holds a row-major tensor, as `torch.save` usually writes it."""
    import torch

    opener = partial(open_file, info)
    # TypeError is for a dtype that NumPy lacks.
    with suppress(zipfile.BadZipFile, pickle.UnpicklingError, TypeError), opener() as file:
        archive = zipfile.ZipFile(file)
        storages = [member for member in archive.infolist() if member.filename.split("/")[1:-1] == ["data"]]
        if len(storages) != 1 or storages[0].compress_type != zipfile.ZIP_STORED:
            return None
        with archive.open(storages[0]):
            start = file.tell()
        file.seek(0)
        tensor = torch.load(file, map_location="meta", weights_only=True)  # its shape and strides, without its values
        if isinstance(tensor, torch.Tensor) and tensor.is_contiguous():
            dtype = torch.empty(0, dtype=tensor.dtype).numpy().dtype
            offset = int(tensor.storage_offset()) * dtype.itemsize
            if offset + tensor.numel() * dtype.itemsize <= storages[0].file_size:
                return Stored(info.uri, tuple(tensor.shape), dtype, start + offset, opener, info.size)
    return None
