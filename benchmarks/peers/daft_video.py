"""A Daft source of video frames. `daft.read_video_frames` decodes on one thread, and hung on two cores in Daft 0.7."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from benchmarks.common.robot_video import HEIGHT, WIDTH, decode
from benchmarks.peers.engines import local_daft

daft = local_daft()
_FRAME = HEIGHT * WIDTH * 3
_COLUMNS = pa.schema({"path": pa.large_string(), "frame_index": pa.int64(), "data": pa.list_(pa.uint8(), _FRAME)})
_SCHEMA = daft.Schema.from_pyarrow_schema(_COLUMNS)


@dataclass
class Video(daft.io.DataSourceTask):
    path: str
    schema = _SCHEMA

    async def read(self) -> AsyncIterator[daft.recordbatch.RecordBatch]:
        batches, first = decode(self.path), 0
        while (frames := await asyncio.to_thread(next, batches, None)) is not None:
            pixels = pa.FixedSizeListArray.from_arrays(frames.reshape(-1), _FRAME)
            columns = [[self.path] * len(frames), first + np.arange(len(frames)), pixels]
            yield daft.recordbatch.RecordBatch.from_arrow_table(pa.table(columns, schema=_COLUMNS))
            first += len(frames)


@dataclass
class Videos(daft.io.DataSource):
    paths: list[str]
    name = "Videos"
    schema = _SCHEMA

    async def get_tasks(self, pushdowns: object) -> AsyncIterator[Video]:
        for path in self.paths:
            yield Video(path)
