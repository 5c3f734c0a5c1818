"""Calling the product as a user does, and checking a dataset against NumPy."""

import json
import signal

import numpy as np
from click.testing import CliRunner

import latentmill
from latentmill.cli.main import cli
from support.data import sums_of

SUMS = {"encoder": "python", "factory": "support.models:sums", "input": "uint8", "dtype": "float32"}
IDENTITY = SUMS | {"factory": "support.models:identity"}
NUMBERS = SUMS | {"factory": "support.models:shown_number"}
LENIENT = {"max_failed": "100%", "max_removed": "100%"}


def job(path, store, dataset=SUMS, checks=None, **source):
    return {"source": {"path": path, **source}, "store": store, "datasets": {"set": dataset}, "checks": checks or {}}


def run(job, **flags):
    return next(iter(latentmill.run(job, **flags).datasets.values()))


def publish(*arguments, **options):
    return latentmill.open(run(job(*arguments, **options)).uri)


def counts(report):
    return report.encoded, report.reused, report.removed, len(report.failed)


def save_job(path, job):
    path.write_text(json.dumps(job, default=str))
    return path


def command(*arguments):
    """An error that would have shown as a traceback is raised."""
    return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)


def joined(cache, field):
    return np.concatenate([episode[field] for episode in cache])


def files_below(folder):
    return {path: path.stat().st_ctime_ns for path in folder.rglob("*") if path.is_file()}


def allow_ctrl_c():
    """For `preexec_fn`. A shell leaves SIGINT ignored in a job that it puts in the background."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def assert_close(found, expected, **options):
    """Also in shape and dtype. NumPy 1's `assert_allclose` has no `strict` for that."""
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found, expected, **options)


def assert_statistics(found, values, quantiles=True):
    values = values.astype(np.float64).reshape(-1, *values.shape[1:][-1:])
    expected = {"mean": np.nanmean, "std": np.nanstd, "min": np.nanmin, "max": np.nanmax}
    if quantiles:
        expected["q01"] = lambda values, axis: np.nanquantile(values, 0.01, axis)
        expected["q99"] = lambda values, axis: np.nanquantile(values, 0.99, axis)
    assert found.keys() == {*expected, "count", "nan"}
    assert found["count"] == len(values)
    np.testing.assert_array_equal(found["nan"], np.isnan(values).sum(0))
    for name, function in expected.items():
        assert_close(found[name], function(values, 0), rtol=1e-9, atol=1e-9, err_msg=name)


def assert_holds(cache, episodes, offset=0):
    """The dataset is exactly these episodes, by id or in order, through SUMS. Statistics included."""
    if isinstance(episodes, dict):
        assert sorted(cache.episode_ids) == sorted(episodes)
        episodes = [episodes[name] for name in cache.episode_ids]
    for stored, episode in zip(cache, episodes, strict=True):
        np.testing.assert_array_equal(stored["latents"], sums_of(episode["frames"]) + offset)
        for key in episode.keys() - {"frames"}:
            np.testing.assert_array_equal(stored[key], episode[key], strict=True)
    latents = np.concatenate([sums_of(episode["frames"]) + offset for episode in episodes])
    assert_statistics(cache.stats["latents"], latents, quantiles=False)
    assert_statistics(cache.stats["actions"], np.concatenate([episode["actions"] for episode in episodes]))
