"""Whatever was edited between runs, the newest version is what a first run of the same job would publish."""

import csv
import itertools
import random
import shutil
from contextlib import suppress
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import latentmill
from latentmill.core.errors import Error
from latentmill.store import log
from support.calls import IDENTITY, LENIENT, SUMS, assert_close, command, job, run, save_job
from support.data import draw, write_folder
from support.text import save_text_model

VIDEO = SUMS | {"factory": "support.models:running_posterior", "time_stride": 2}
ENDS = IDENTITY | {"frames": [-1, 0], "crop": [0, 0, 2, 2]}
FIRST = SUMS | {"frames": [0], "cameras": "b"}
DATASET_KEYS = {
    "clip": [
        *({"frames": 5, "starts": starts} for starts in (1, 2, 4)),
        {"frames": 5, "hop": 3, "last": "pad"},
        {"frames": 9, "last": "drop"},
    ],
    "augment": [{"views": 1, "color": 0.3}],
    "extra": [{"ends": ENDS}, {"first": FIRST}, {"ends": ENDS, "first": FIRST}, {"ends": FIRST}],
    "store_logvar": [False],
    "condition": ["frame", "first_frame"],
}
SOURCE_KEYS = {
    "annotations": ["labels.csv"],
    "shift_actions": [2, -1, "shift"],
    "frame_stride": [2],
    "alignment": ["arriving"],
    "task": ["do {task} in {id}"],
    "where": [{"scene": "kitchen"}],
    "exclude": [["ep_1"]],
    "columns": [[]],
}
LABELS = {"task": ["", "push", "pull"], "shift": ["", 0, 1, -2], "scene": ["kitchen", "kitchen", "lab"]}


class Lab:
    def __init__(self, root, seed, text):
        self.root, self.random, self.numbers = root, random.Random(seed), itertools.count()
        self.labels = {}
        self.forget_keys()
        self.model = self.random.choice([VIDEO, VIDEO, SUMS | {"factory": "support.models:posterior"}])
        self.choices = DATASET_KEYS | {"text": [{"weights": text, "max_length": 8}]}
        self.choices["extra"] = [*self.choices["extra"], {"words": {"input": "task", "weights": text, "max_length": 6}}]
        for _ in range(3):
            self.add()

    def forget_keys(self):
        self.source, self.dataset = {"annotations": "labels.csv"}, {}

    def job(self, store="out"):
        with (self.root / "labels.csv").open("w") as file:
            rows = ([name, *own.values()] for name, own in self.labels.items())
            csv.writer(file).writerows([["id", *LABELS], *rows])
        keys = job("source", store, self.model | self.dataset, LENIENT, cameras=["a", "b"], **self.source)
        return save_job(self.root / "job.json", keys)

    def edit(self):
        kinds = [self.add, self.remove, self.copy, self.rename, self.rewrite, self.relabel]
        kinds += [self.run_and_crash, self.run_and_crash, self.run_some, *[self.set_key] * 8]
        edit = self.random.choice(kinds)
        print(edit.__name__, edit())  # pytest shows it with a failure

    def use_a_command(self, target):
        commands = {
            "compact": [],
            "gc": ["--keep", 1],
            "verify": ["--parity", 2, "--job", self.job()],
            "audit": ["--out", target.with_suffix(".csv")],
            "report": ["--out", target.with_suffix(".html")],
            "export": [target, "--layout", "webdataset"],
        }
        print(name := self.random.choice(list(commands)))
        assert (result := command(name, self.root / "out/set", *commands[name])).exit_code == 0, result.output

    def add(self):
        name = self._new_name()
        episode = draw(self.random.randint(6, 16), self.random.getrandbits(16))
        frames = episode.pop("frames")
        write_folder(self.root / "source" / name, episode | {"a": frames, "b": 254 - frames})
        return name

    def remove(self):
        if len(self.labels) < 3:
            return None
        shutil.rmtree(folder := self._any_folder())
        del self.labels[folder.name]
        return folder.name

    def copy(self):
        return shutil.copytree(self._any_folder(), self.root / "source" / self._new_name()).name

    def rename(self):
        del self.labels[(folder := self._any_folder()).name]
        return folder.rename(folder.with_name(self._new_name())).name

    def rewrite(self):
        path = self._any_folder() / self.random.choice(["a.npy", "actions.npy", "state.npy"])
        np.save(path, np.load(path)[::-1])
        return str(path.relative_to(self.root))

    def relabel(self):
        name, column = self._any_folder().name, self.random.choice(list(LABELS))
        self.labels[name][column] = self.random.choice(LABELS[column])
        return name, column, self.labels[name][column]

    def set_key(self):
        keys, choices = self.random.choice([(self.source, SOURCE_KEYS), (self.dataset, self.choices)])
        key = self.random.choice(list(choices))
        keys[key] = self.random.choice([own for own in (None, *choices[key]) if own != keys.get(key)])
        return key, keys[key]

    def run_and_crash(self):
        """Its receipts stay, for a later run that may have other settings."""
        with mock.patch.object(log, "append", side_effect=Error("on purpose")), suppress(Error):
            run(self.job())

    def run_some(self):
        name, force = self._any_folder().name, self.random.random() < 0.5
        with suppress(Error):
            run(self.job(), episodes=[name], force=force)
        return name, force

    def _any_folder(self):
        return self.root / "source" / self.random.choice(list(self.labels))

    def _new_name(self):
        name = f"ep_{next(self.numbers)}"
        self.labels[name] = {column: self.random.choice(values) for column, values in LABELS.items()}
        return name


def all_windows(cache):
    windows = latentmill.Windows(cache, length=1, sample=False, framework="numpy", normalize=["actions"])
    return [windows[index] for index in range(len(windows))]


def assert_same_fields(found, expected):
    for own, other in zip(found, expected, strict=True):
        assert sorted(own) == sorted(other)
        for name in other:
            assert_close(own[name], other[name], rtol=1e-6, atol=1e-5, err_msg=name)


def assert_same(cache, fresh):
    assert (cache.recipe, dict(cache.fields), cache.failures) == (fresh.recipe, dict(fresh.fields), fresh.failures)
    pd.testing.assert_frame_equal(cache.episodes, fresh.episodes, check_like=True)
    assert_same_fields(cache, fresh)
    assert cache.stats.keys() == fresh.stats.keys()
    assert_same_fields([cache.stats[name] for name in fresh.stats], fresh.stats.values())
    assert_same_fields(all_windows(cache), all_windows(fresh))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    save_text_model(folder := tmp_path_factory.mktemp("text"), "t5")
    return folder


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(4))
def test_a_run_after_any_edits_equals_a_first_run(tmp_path, text, seed):
    lab = Lab(tmp_path, seed, text)
    for night in range(8):
        for _ in range(lab.random.randint(1, 5)):
            lab.edit()
        try:
            fresh = latentmill.open(run(lab.job(f"fresh_{night}")).uri)
        except Error as error:  # such as `where` without the annotations
            with pytest.raises(type(error)):
                run(lab.job())
            lab.forget_keys()
            continue
        assert_same(latentmill.open(run(lab.job()).uri), fresh)
        assert not run(lab.job()).published
        lab.use_a_command(tmp_path / f"output_{night}")
