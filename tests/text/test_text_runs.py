"""What a run with `text` encodes again, and how the store, the fleet and readers handle its files."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import latentmill
from latentmill.cache.task_embeddings import text_of
from latentmill.config.job import Request
from latentmill.core.errors import DamageError
from latentmill.fleet.child import take_shards
from latentmill.fleet.dispatch import dispatch
from latentmill.fleet.pools import Status
from latentmill.fleet.sharding import label
from latentmill.fleet.work_queue import WorkQueue
from latentmill.pipeline.planning.jobs import load_job
from latentmill.pipeline.run import Stages, run_job
from support.calls import SUMS, command, job, run, save_job
from support.data import draw_many, flip_bit
from support.flaky import FLAKY
from support.text import plain_embedding, save_text_model, set_task, write_tasks

TASKS = ["push", "pull it", "push"]


class Setting:
    def __init__(self, folder):
        self.source = write_tasks(folder / "source", draw_many(3, 4, 2), TASKS)
        self.weights, self.dataset = folder / "text", folder / "out/set"
        self._model = save_text_model(self.weights, "t5")

    def job(self, **keys):
        return job(self.source, self.dataset.parent, SUMS | {"text": {"weights": self.weights, **keys}})

    def work(self, **keys):
        report = run(self.job(**keys))
        return report.version, report.frames, report.texts

    def assert_holds(self, tasks, template="{}"):
        for episode, task in zip(latentmill.open(self.dataset), tasks, strict=True):
            expected = plain_embedding(*self._model, template.format(task), 32)
            np.testing.assert_allclose(episode["task_embedding"], expected, atol=1e-5)


@pytest.fixture
def setting(tmp_path):
    return Setting(tmp_path)


@pytest.mark.slow
def test_text_encodes_no_frame_and_no_instruction_twice(setting):
    plain = job(setting.source, setting.dataset.parent)
    first = latentmill.open(run(plain).uri)
    assert text_of(first) is None
    assert run(setting.job(), dry_run=True).planned
    assert setting.work() == (2, 0, 3)
    assert latentmill.open(setting.dataset).recipe == first.recipe
    setting.assert_holds(TASKS)
    assert setting.work() == (2, 0, 0)
    set_task(setting.source / "ep_1", "lift")
    assert setting.work() == (3, 0, 1)
    setting.assert_holds(["push", "lift", "push"])
    set_task(setting.source / "ep_1", "pull it")
    assert setting.work() == (4, 0, 0)
    assert setting.work(template="Arm: {task}") == (5, 0, 3)
    setting.assert_holds(TASKS, "Arm: {}")
    assert run(setting.job(template="Arm: {task}"), force=True).texts == 3
    assert "task_embedding" not in latentmill.open(run(plain).uri)[0]


@pytest.mark.slow
def test_gc_keeps_the_text_of_kept_versions_and_no_other(setting):
    setting.work()
    setting.work(template="Arm: {task}")
    assert command("gc", setting.dataset, "--keep", 1, "--keep-days", 0).exit_code == 0
    assert len(list(setting.dataset.glob("*/*.text.*"))) == 2  # one shard file and one table
    assert command("verify", setting.dataset).exit_code == 0
    setting.assert_holds(TASKS, "Arm: {}")
    assert setting.work() == (3, 0, 3)


@pytest.mark.slow
def test_a_damaged_embedding_is_found_and_only_it_is_encoded_again(setting):
    setting.work()
    flip_bit(next(setting.dataset.glob("shards/*.text.*")), -1)  # the longest task comes last
    with pytest.raises(DamageError):
        latentmill.open(setting.dataset)[1]["task_embedding"]
    result = command("verify", setting.dataset)
    assert result.exit_code == 1
    assert "ep_1: task_embedding does not match its checksum" in result.stderr
    assert setting.work() == (2, 0, 1)
    setting.assert_holds(TASKS)


@pytest.mark.slow
def test_no_version_is_published_on_a_missing_text_file(setting):
    setting.work()
    next(setting.dataset.glob("shards/*.text.*")).unlink()
    set_task(setting.source / "ep_1", "lift")
    with pytest.raises(DamageError, match="whole_file"):
        setting.work()
    assert command("verify", setting.dataset).exit_code == 1
    assert setting.work() == (2, 0, 2)
    setting.assert_holds(["push", "lift", "push"])


def test_readers_can_be_pickled_without_the_embeddings(setting):
    setting.work()
    cache = latentmill.open(setting.dataset)
    text, size = text_of(cache), len(pickle.dumps(text_of(cache)))
    text.embedding("push")[:] = 0  # the caller's own copy
    assert len(pickle.dumps(text)) == size
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(text)).embedding("push"), cache[0]["task_embedding"])
    np.testing.assert_array_equal(text.embedding(None), text.embedding(""))
    assert "max_length=512" in command("show", setting.dataset).stdout


class Pools:
    """Children that run at once, in this process. The first to claim the text shard dies."""

    poll_seconds = 0

    def __init__(self, shards):
        self.slots, self._statuses, self._shards = {"a": 1, "b": 1}, {}, shards

    def start(self, pool, assignment):
        queue = WorkQueue.find(assignment)
        if queue.plan.texts and not queue.is_retry and queue.claim(assignment.child) is not None:
            self._statuses[assignment.child] = Status("killed", "out of memory")
            return
        take_shards(assignment, lambda: True, self._encode)
        self._statuses[assignment.child] = Status("finished")

    def _encode(self, worker, shard):
        self._shards.append(label(shard))
        worker.encode(shard)

    def poll(self, children):
        return {child: self._statuses[child] for child in children}

    def unserved(self):
        return ()


def test_one_child_encodes_the_text_after_the_frames_even_if_one_dies(setting):
    shards = []
    stages = Stages(lambda plan: dispatch(plan, Pools(shards), lambda finished: None))
    report = run_job(load_job(setting.job()), Request(), stages).datasets["set"]
    assert (shards.count("text"), shards[-1], report.texts) == (1, "text", 3)
    assert "out of memory" in " ".join(report.warnings)
    setting.assert_holds(TASKS)


def test_an_idle_run_imports_no_model_library(setting, tmp_path):
    setting.work()
    code = (
        "import sys, latentmill; latentmill.run(sys.argv[1]); "
        "print({'torch', 'pandera', 'transformers'} & sys.modules.keys())"
    )
    path = save_job(tmp_path / "job.yaml", setting.job())
    assert subprocess.check_output([sys.executable, "-c", code, path], text=True) == "set()\n"


@pytest.mark.parametrize("masked", [True, False])
def test_a_task_that_is_cut_is_named_and_one_that_just_fits_is_not(tmp_path, masked):
    [warning] = run(Setting(tmp_path).job(max_length=6, masked=masked)).warnings
    assert warning == "`text.max_length` cuts 1 task to 6 tokens: 'pull it'. The longest has 9."


def test_a_forced_episode_that_fails_keeps_its_text(tmp_path):
    setting = Setting(tmp_path)
    (spec := setting.job())["datasets"]["set"] |= FLAKY | {"options": {"switch": str(tmp_path / "switch"), "on": 2}}
    before = latentmill.open(run(spec).uri)["ep_2"]["task_embedding"]
    (tmp_path / "switch.on").touch()
    report = run(spec, force=True)
    assert report.deferred.keys() == {"ep_2"}
    np.testing.assert_array_equal(latentmill.open(report.uri)["ep_2"]["task_embedding"], before)
