import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import latentmill
from latentmill.config.job import allowance
from latentmill.pipeline.planning.jobs import load_job
from support.needs import ROOT

CLEAN = """\
source:
  path: données/my episodes.h5
  frame_stride: 2
  exclude: [007, no, 1e3]
store: ../out
datasets:
  pusht:
    encoder: vit
    weights: owner/model
    resize: [224, 224]
"""


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "job.yaml").write_bytes(text.encode(encoding))
        return load_job(tmp_path / "job.yaml")

    return load


def test_paths_start_at_the_job_file_and_ids_stay_text(load, tmp_path):
    job = load(CLEAN)
    assert (job.source.path, job.store) == (f"{tmp_path}/données/my episodes.h5", str(tmp_path.parent / "out"))
    assert job.source.exclude == ("007", "no", "1e3")
    assert job.datasets["pusht"].weights == "owner/model"
    (tmp_path / "owner/model").mkdir(parents=True)
    assert load(CLEAN).datasets["pusht"].weights == f"{tmp_path}/owner/model"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8-sig"),
        (CLEAN.replace("\n", "\r\n"), "utf-16"),
        (CLEAN.replace("  ", "\t"), "utf-8"),
        (CLEAN.replace(": ", ":\t").replace("\n", " \t# note\n"), "utf-8"),
        (CLEAN.replace("  ", "\u00a0\u00a0").replace(": ", ":\u00a0"), "utf-8"),
        (CLEAN.replace(": 2", ': "2"').replace("[224, 224]", "['224', 224]"), "utf-8"),
        ("---\n" + CLEAN.replace("[224, 224]", "224") + "checks:\n", "utf-8"),
        (CLEAN.replace("    encoder: vit\n", "    <<: {encoder: vit, resize: 8}\n"), "utf-8"),
    ],
)
def test_a_file_as_people_save_it_works_like_a_clean_one(load, text, encoding):
    assert load(text, encoding) == load(CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "frame_stride",
            "frame_strid",
            "line 3: `source.frame_strid` is not a known key. Did you mean `frame_stride`?",
        ),
        ("store:", "stor:", "line 5: `stor` is not a known key. Did you mean `store`?"),
        ("resize", "resise", "line 10: `datasets.pusht.resise` is not a known key. Did you mean `resize`?"),
        ("resize: [224, 224]", "ouput: cls", "Did you mean `output`?"),
        ("resize: [224, 224]", "clip: {frame: 3}", "Did you mean `frames`?"),
        ("encoder:", "encodr:", "`datasets.pusht.encoder` is missing. Is `encodr` a misspelling of it?"),
        ("encoder: vit", "encoder: ViT", "line 8: `datasets.pusht.encoder` cannot be 'ViT'. Did you mean `vit`?"),
        ("resize: [224, 224]", "precision: fp16", "write 'float32', 'tf32', 'float16' or 'bfloat16' or write 'auto'"),
        ("[224, 224]", "224x224", "line 10: `datasets.pusht.resize` cannot be '224x224': write [height, width]"),
        ("[224, 224]", "[224, 99999]", "each from 1 to 16384"),
        (": 2\n", ": 0\n", "line 3: `source.frame_stride` cannot be '0'"),
        ("frame_stride: 2", "pixels: {range: [0, 1]}", "line 3: `source.pixels.range` cannot be"),
        ("frame_stride: 2", "min_age: soon", "write a duration such as 90s"),
        ("store:", "checks: {max_failed: 0.05}\nstore:", "write a share such as 5%"),
        ("store:", "store: a\nstore:", "line 6: `store` is already set on line 5"),
        ("  frame_stride", "\tframe_stride", "line 3: this line is indented with a tab and line 2 with spaces"),
        ("[007, no, 1e3]", "*_old", "line 4"),
        ("  pusht:", "  ../pusht:", "a dataset's name is one folder name"),
        ("../out", "gs://lab/out", "no local path, s3:// or hf:// URI"),
        pytest.param("[007, no, 1e3]", "[" * 5000, "nests more than 16 levels", id="deep"),
        pytest.param("[007, no, 1e3]", "&a [*a]", "aliases expand", id="circular"),
        pytest.param("[007, no, 1e3]", "#" * 2**20, "larger than a job file may be", id="large"),
    ],
)
def test_a_mistake_gets_its_line_and_the_fix(load, old, new, message):
    with pytest.raises(latentmill.Error, match=re.escape(message)) as refusal:
        load(CLEAN.replace(old, new))
    assert refusal.value.exit_status == 2


def test_another_encoding_is_not_guessed_at(load):
    with pytest.raises(latentmill.Error, match="line 2: this is not UTF-8"):
        load(CLEAN, "cp1252")


def test_a_factory_s_options_keep_their_types(load):
    options = "factory: a:b\n    options: {n: 3, eps: 1e-6, on: true, name: '3', none: null}"
    job = load(CLEAN.replace("vit", "python").replace("resize: [224, 224]", options))
    assert job.datasets["pusht"].options == {"n": 3, "eps": 1e-6, "on": True, "name": "3", "none": None}


@settings(max_examples=300)
@given(st.integers(0, len(CLEAN)), st.integers(0, 12), st.text(" \t\n:-[]{}&*!#'\"<|>?%@a1\0", max_size=5))
def test_no_typo_gives_a_traceback(load, start, removed, typed):
    try:
        job = load(CLEAN[:start] + typed + CLEAN[start + removed :])
    except latentmill.Error as error:
        job = error
    assert getattr(job, "exit_status", None) == 2 or job.datasets


@pytest.mark.parametrize(("limit", "total", "allowed"), [("5%", 24, 2), ("7%", 100, 7), ("0%", 9, 0), ("3", 1000, 3)])
def test_shares_round_up_exactly(limit, total, allowed):
    assert allowance(limit, total) == allowed


@pytest.mark.parametrize("name", ["lewm", "cosmos", "navdreams", "gaussian", "vq"])
def test_the_job_files_in_deployments_run(reference, out, name):
    source, weights = {
        "lewm": ("lewm/pusht.h5", ["lewm/model"]),
        "cosmos": ("cosmos/episodes", ["cosmos/encoder_state.pt"]),
        "navdreams": ("navdreams/episodes", ["navdreams/e2e.zip", "navdreams/transformer", "navdreams/transformer"]),
        "gaussian": ("vae/train", ["vae/vae.pt"]),
        "vq": ("vq/train256", ["vq/checkpoint.pt"]),
    }[name]
    path = ROOT / f"deployments/{name}.yaml"
    names = load_job(path).datasets
    overrides = {f"datasets.{name}.weights": reference / file for name, file in zip(names, weights, strict=True)}
    report = latentmill.run(
        path, overrides=overrides | {"source.path": reference / source, "store": out}, limit_episodes=1
    )
    assert [dataset.encoded for dataset in report.datasets.values()] == [1] * len(weights)


@pytest.mark.parametrize(("on_disk", "typed"), [("vid\u00e9os", "vide\u0301os"), ("vide\u0301os", "vid\u00e9os")])
def test_an_accent_finds_its_folder_however_it_is_composed(tmp_path, on_disk, typed):
    (tmp_path / on_disk).mkdir()
    job = {"source": {"path": tmp_path / typed}, "store": "out", "datasets": {"a": {"encoder": "vit"}}}
    assert load_job(job).source.path == str(tmp_path / on_disk)
