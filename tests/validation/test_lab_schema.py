"""`checks.schema`: a lab's own pandera schema."""

import numpy as np
import pytest

import latentmill
from latentmill.core.errors import MachineError
from latentmill.validation import lab_schema
from support.calls import assert_holds, counts, job, run, save_job
from support.data import draw_many, write_folders

RULES = """\
import pandera.xarray as pa

EPISODE = pa.DatasetSchema(
    data_vars={{
        "actions": pa.DataVar(checks=pa.Check(lambda actions: bool((abs(actions) <= {bound}).all()), name="in_reach")),
        "latents": pa.DataVar(dims=("step", "latents_1")),
    }}
)
"""


@pytest.fixture
def episodes():
    drawn = {f"ep_{index}": episode for index, episode in enumerate(draw_many(5, 6, 7))}
    drawn["ep_1"]["actions"][3, 1] = 50
    return drawn


@pytest.fixture
def job_with(tmp_path, episodes):
    write_folders(tmp_path / "source", episodes.values())

    def job_with(rules, schema="rules:EPISODE"):
        (tmp_path / "rules.py").write_text(rules or "")
        return save_job(tmp_path / "job.yaml", job("source", "out", checks={"schema": schema} if rules else {}))

    return job_with


def test_it_sets_aside_exactly_the_episode_that_breaks_it(job_with, episodes):
    report = run(job_with(RULES.format(bound=10)))
    [failure] = report.failed
    assert (failure["episode"], failure["stage"]) == ("ep_1", "validate")
    assert "failed check: in_reach" in failure["reason"]
    del episodes["ep_1"]
    assert_holds(latentmill.open(report.uri), episodes)


def test_adding_or_editing_it_judges_published_episodes_and_encodes_nothing(job_with, episodes):
    assert counts(run(job_with(None))) == (3, 0, 0, 0)
    for bound, failed, version in ((10, 1, 2), (10, 1, 2), (20, 1, 2), (99, 0, 3), (10, 1, 4), (None, 0, 5)):
        report = run(job_with(bound and RULES.format(bound=bound)))
        assert (counts(report), report.version) == ((0, 3 - failed, 0, failed), version)
    assert_holds(latentmill.open(report.uri), episodes)


def test_an_edit_to_a_module_that_it_imports_counts_too(job_with, tmp_path):
    for bound, failed in ((10, 1), (99, 0)):
        (tmp_path / "reach.py").write_text(f"BOUND = {bound}")
        assert len(run(job_with("from reach import BOUND\n" + RULES.format(bound="BOUND"))).failed) == failed


def test_only_the_fields_that_it_looks_at_are_read(job_with, monkeypatch):
    read, real = [], lab_schema.read_slice
    monkeypatch.setattr(lab_schema, "read_slice", lambda folder, s: read.append(s.field.role) or real(folder, s))
    run(job_with(RULES.format(bound=99).replace('"latents": pa.DataVar(dims=("step", "latents_1")),', "")))
    assert read == ["actions"] * 3


def test_a_store_that_fails_is_no_broken_rule(job_with, monkeypatch):
    def fail(folder, stored):
        raise MachineError("The store is down.")

    monkeypatch.setattr(lab_schema, "read_slice", fail)
    with pytest.raises(MachineError):
        run(job_with(RULES.format(bound=10)))


def test_it_sees_the_values_as_they_are_published(job_with, episodes, tmp_path):
    rules = "import pandera.xarray as pa\nSEEN = {}\n"
    rules += "EPISODE = pa.DatasetSchema(checks=pa.Check(lambda e: SEEN.setdefault(e.attrs['id'], e) is not None))"
    cache = latentmill.open(run(job_with(rules)).uri)
    seen = lab_schema.import_source("rules:SEEN", str(tmp_path)).SEEN
    for name in episodes:
        assert set(seen[name]) == set(cache[name])
        for field, values in cache[name].items():
            np.testing.assert_array_equal(seen[name][field].values, values, strict=True)


@pytest.mark.parametrize(
    ("rules", "schema", "complaint"),
    [
        ("EPISODE = 1", "rules:EPISODE", "is a int. Name a pandera.xarray.DatasetSchema"),
        ("EPISODE = 1", "rules:OTHER", "does not load.*OTHER"),
        ("EPISODE = (", "rules:EPISODE", "does not load"),
        ("EPISODE = 1", "absent:EPISODE", "Put absent.py beside the job file"),
        ("EPISODE = 1", "rules.py", "write module:name"),
    ],
)
def test_a_wrong_schema_is_refused_before_any_encoding(job_with, out, rules, schema, complaint):
    with pytest.raises(latentmill.Error, match=complaint):
        run(job_with(rules, schema))
    assert not out.exists()
