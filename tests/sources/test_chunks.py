"""Chunked arrays read back as the bytes that were stored."""

import numcodecs
import numpy as np
import pytest
import zarr

from latentmill.sources.filetypes import chunked
from support.calls import IDENTITY, LENIENT, joined, publish

FRAMES = np.random.default_rng(0).integers(0, 16, (90, 96, 128, 3), np.uint8)
LAYOUTS = {
    "2, blosc": {"zarr_format": 2, "compressors": numcodecs.Blosc()},
    "2, zstd": {"zarr_format": 2, "compressors": numcodecs.Zstd()},
    "2, raw": {"zarr_format": 2, "compressors": None},
    "2, by columns": {"zarr_format": 2, "order": "F"},
    "2, deltas": {"zarr_format": 2, "filters": numcodecs.Delta("u1")},
    "3, zstd": {},
    "3, blosc": {"compressors": zarr.codecs.BloscCodec()},
    "3, transposed": {"filters": zarr.codecs.TransposeCodec(order=(0, 2, 1, 3))},
    "3, sharded": {"shards": (64, *FRAMES.shape[1:])},
}


def write_buffer(path, zarr_format=3, **layout):
    group = zarr.create_group(path, zarr_format=zarr_format)
    group.create_array("data/img", data=FRAMES, chunks=(32, *FRAMES.shape[1:]), **layout)
    group.create_array("data/action", data=np.linspace(1, 2, len(FRAMES)))
    group.create_array("meta/episode_ends", data=np.array([20, 50, 90]))
    return path


@pytest.mark.parametrize("layout", LAYOUTS)
def test_large_zarr_chunks_read_as_they_were_written(tmp_path, out, layout):
    cache = publish(write_buffer(tmp_path / "a.zarr", **LAYOUTS[layout]), out, IDENTITY)
    assert joined(cache, "latents").tobytes() == FRAMES.tobytes()


@pytest.mark.parametrize("layout", ["2, blosc", "2, zstd", "2, raw"])
@pytest.mark.parametrize("rows", [None, 31, 33])
def test_a_zarr_chunk_that_is_cut_or_of_another_size_fails_its_episode(tmp_path, out, layout, rows):
    source, codec = write_buffer(tmp_path / "a.zarr", **LAYOUTS[layout]), LAYOUTS[layout]["compressors"]
    chunk, data = source / "data/img/2.0.0.0", FRAMES[:rows].tobytes()
    chunk.write_bytes(chunk.read_bytes()[:-9] if rows is None else codec.encode(data) if codec else data)
    cache = publish(source, out, IDENTITY, LENIENT)
    assert [failure["episode"] for failure in cache.failures] == ["2"]
    assert joined(cache, "latents").tobytes() == FRAMES[:50].tobytes()


@pytest.mark.parametrize("rows", [range(90), range(5, 77), range(39, 41)])
def test_a_large_chunk_is_handed_on_in_small_pieces(monkeypatch, rows):
    monkeypatch.setattr(chunked, "CHUNK_BYTES", 4 * FRAMES[0].nbytes)
    reader = chunked.ChunkedRows("rgb", FRAMES.shape, FRAMES.dtype, 40, lambda start, stop: FRAMES[start:stop].copy())
    pieces = list(reader.frames(rows).chunks())
    np.testing.assert_array_equal(np.concatenate(pieces), FRAMES[rows])
    assert max(map(len, pieces)) <= 4
