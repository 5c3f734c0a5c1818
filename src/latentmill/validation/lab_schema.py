"""A lab's own rules, `checks.schema`: a pandera schema that gets each episode as an `xarray.Dataset`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from pandera.xarray import DatasetSchema
from xarray.backends import BackendArray
from xarray.core import indexing

from latentmill.core.errors import EpisodeError, Error, JobError, describe
from latentmill.encoders.weights.factory import import_source
from latentmill.store.folder import Folder
from latentmill.store.records import TEXT_DTYPES, EpisodeRecord, Field, Slice
from latentmill.store.shards import read_slice
from latentmill.validation.checks import failed_check, run_pandera


def load_schema(reference: str, folder: str) -> DatasetSchema:
    """`reference` is `module:name`, and `folder` is the job file's."""
    try:
        schema = getattr(import_source(reference, folder), reference.partition(":")[2])
    except Error:
        raise
    except Exception as error:
        raise JobError(f"`checks.schema` {reference} does not load: {describe(error)}. Correct it.") from error
    schema = schema.to_schema() if hasattr(schema, "to_schema") else schema
    if not isinstance(schema, DatasetSchema):
        raise JobError(
            f"`checks.schema` {reference} is a {type(schema).__name__}. Name a pandera.xarray.DatasetSchema."
        )
    return schema


def check_record(schema: DatasetSchema, folder: Folder, record: EpisodeRecord) -> EpisodeError | None:
    """Only the fields whose values the schema looks at are read from the store."""
    arrays = {name: _StoredArray(folder, stored) for name, stored in record.slices.items()}
    names = _public_names({name: stored.field for name, stored in record.slices.items()})
    variables = {names[name]: array.as_variable(names[name]) for name, array in arrays.items()}
    attributes = {"id": record.id, "task": record.task, "split": record.split}
    errors = run_pandera(schema, xr.Dataset(variables, attrs=attributes))
    for array in arrays.values():
        if array.failure:  # pandera would count a store that is down as a failed check
            raise array.failure
    for error in errors:
        check = getattr(error.check, "name", None) or error.check or error.reason_code.name.lower()
        return failed_check(f"`checks.schema`: {describe(error)}", str(check), error)
    return None


class _StoredArray(BackendArray):
    def __init__(self, folder: Folder, stored: Slice) -> None:
        self.shape = (stored.rows, *stored.field.shape)
        self.dtype = np.dtype(stored.field.dtype)
        self.failure: Error | None = None
        self._folder, self._stored = folder, stored

    def as_variable(self, name: str) -> xr.Variable:
        first = "step" if self._stored.field.role in ("latent", "steps") else f"{name}_row"
        dimensions = [first, *(f"{name}_{axis}" for axis in range(1, len(self.shape)))]
        if self._stored.field.dtype in TEXT_DTYPES:  # whose width is known only once it is read
            return xr.Variable(dimensions, self._read(()))
        return xr.Variable(dimensions, indexing.MemoryCachedArray(indexing.LazilyIndexedArray(self)))

    def __getitem__(self, key: Any) -> np.ndarray:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.BASIC, self._read)

    def _read(self, key: tuple[Any, ...]) -> np.ndarray:
        try:
            return read_slice(self._folder, self._stored)[key]
        except Error as error:
            self.failure = error
            raise


def _public_names(fields: Mapping[str, Field]) -> dict[str, str]:
    """As `latentmill.open` names them: with one camera, `latents.<camera>` is `latents`."""
    is_alone = len({field.camera for field in fields.values() if field.camera}) == 1
    bare = {name: name.removesuffix(f".{field.camera}") for name, field in fields.items() if field.camera and is_alone}
    return {name: name if bare.get(name) in fields else bare.get(name, name) for name in fields}
