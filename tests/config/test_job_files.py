import json
import re

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import latentmill
from latentmill.config import yaml_file
from latentmill.config.job import allowance
from latentmill.pipeline.planning.jobs import load_job
from support import checkpoints
from support.calls import command
from support.data import write_folders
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
BOMB = "[&a0 {k: v}, " + ", ".join(f"&a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}" for n in range(9)) + "]"
OPTIONS = ("datasets", "a", "options")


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
        (CLEAN.replace("  ", "\t").replace("\n", "\r\n"), "utf-16"),
        (CLEAN.replace(": 2", ': "2"').replace("[224, 224]", "['224', 224]"), "utf-8"),
        (CLEAN.replace("[224, 224]", "!!python/tuple [224, 224]"), "utf-8"),
        (CLEAN.replace("    encoder: vit\n", "    <<: [{encoder: vit}, {encoder: vq, resize: 8}]\n"), "utf-8"),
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
        ("  frame_stride", "\tframe_stride", "Indent with ordinary spaces throughout"),
        ("  frame_stride", "\u00a0\u00a0frame_stride", "line 3: this has a no-break space"),
        ("../out", "../out\u00a0", "line 5: this has a no-break space"),
        ("encoder: vit", "<<: {encoder: vit}\n    <<: {dtype: float32}", "line 9: `<<` is already set on line 8. Join"),
        ("[007, no, 1e3]", "[&a x, &a y]", "line 4: an earlier anchor has the same name. Rename one"),
        ("encoder: vit", "<<: vit", "line 8: `<<` can only merge in keys"),
        (": 2\n", ": !!float 2\n", "line 3: a value may have no tag"),
        ("../out", "../out\x07", "holds control characters"),
        pytest.param("[007, no, 1e3]", "&a {<<: *a}", "aliases expand", id="merges itself"),
        ("[007, no, 1e3]", "*_old", "line 4"),
        ("  pusht:", "  ../pusht:", "a dataset's name is one folder name"),
        ("../out", "ftp://lab/out", "not a local path, nor an s3://, gs://"),
        pytest.param("[007, no, 1e3]", "[" * 500, "nests more than 16 levels", id="deep"),
        pytest.param("[007, no, 1e3]", "[" * 500_000, "job.yaml, line 4", id="deeper than the stack"),
        pytest.param("[007, no, 1e3]", "&a [*a]", "aliases expand", id="circular"),
        pytest.param("[007, no, 1e3]", BOMB, "line 4: aliases expand", id="bomb"),
        ("[007, no, 1e3]", r'"\U99999999"', "line 4: found invalid Unicode"),
        ("[007, no, 1e3]", "{{id}}", "line 4: a key must be plain text"),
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


@pytest.mark.parametrize(
    ("text", "value"),
    [("010", 10), ("12:30", "12:30"), ("1:30.5", "1:30.5"), ("-1e-3", -0.001), ("1.5E3", 1500.0), ("!!str 3", "3")],
)
def test_an_option_arrives_as_it_was_written(load, monkeypatch, text, value):
    job = load(
        CLEAN.replace("vit", "python").replace("resize: [224, 224]", f"factory: a:b\n    options: {{x: {text}}}")
    )
    assert repr(job.datasets["pusht"].options) == repr({"x": value})

    def refuse(job, overrides, **flags):
        raise latentmill.Error(repr(list(overrides.values())))

    monkeypatch.setattr("latentmill.api.run", refuse)
    settings = ("--set", f"datasets.a.options.x={text}", "--set", f"datasets.v1.5.options={{x: {text}}}")
    assert command("run", "job.yaml", *settings).stderr == f"Error: {[value, {'x': value}]!r}\n"


def test_other_options_have_their_yaml_types():
    text = "[yes, No, ON, off, y, oN, 1_000, 007, 08, -0x1F, 0b11, 0o17, 1_0.5, 3., .5, 1.0e-3, -.inf, ~, 1.2.3, +4]"
    assert repr(yaml_file.parse(text, "job", OPTIONS)[0]) == repr(yaml.safe_load(text))


def test_options_that_come_through_a_merge_key_get_their_types():
    values = yaml_file.parse("datasets: {a: &a {options: {flip: false}}, b: {<<: *a}}", "job")[0]
    assert values["datasets"]["b"]["options"]["flip"] is False


def test_merged_keys_come_first_and_an_alias_is_typed_where_it_is_used():
    text = "a: &a {x: 1, y: 2}\nb: &b {<<: *a, w: 0}\nc: {z: 3, <<: [*b, {v: 4}], x: 5}\ndatasets: {a: {options: *a}}"
    values = yaml_file.parse(text, "job")[0]
    assert list(values["c"].items()) == [(key, str(value)) for key, value in yaml.safe_load(text)["c"].items()]
    assert values["datasets"]["a"]["options"] == {"x": 1, "y": 2}


@settings(max_examples=100)
@given(
    lines=st.lists(st.text(" \t\u00a0:,-#'\"\\[a1é", max_size=8), min_size=1, max_size=3),
    indent=st.sampled_from(["  ", "\t"]),
    gap=st.sampled_from([" ", "\t", " \t "]),
    newline=st.sampled_from(["\n", "\r\n"]),
)
def test_quoted_text_and_block_scalars_are_never_changed(lines, indent, gap, newline):
    text, block = "".join(lines), ["first", *lines, "last"]
    single, double = text.replace("'", "''"), json.dumps(text, ensure_ascii=False).replace("\\t", "\t")
    document = [
        "top:",
        f"{indent}single:{gap}'{single}'{gap} # note",
        f"{indent}block:{gap}|{gap}",
        *(2 * indent + line for line in block),
        f"{indent}list:{gap}[a,{gap}{double}]{gap}",
        f"{indent}unquoted:{gap}pick,{gap}place{gap}",
    ]
    expected = {"single": text, "block": "\n".join(block) + "\n", "list": ["a", text]}
    expected["unquoted"] = f"pick,{gap}place"
    if indent == "\t":  # which tabs of a block's line are its text cannot be told
        with pytest.raises(latentmill.Error, match="Indent with ordinary spaces"):
            yaml_file.parse(newline.join(document), "job")
        del document[2:-2], expected["block"]
    assert yaml_file.parse(newline.join(document), "job")[0] == {"top": expected}


def test_the_first_of_several_merged_mappings_wins():
    text = "a: &a {x: 1}\nb: &b {<<: *a, x: 2}\nc: {<<: [*a, *b]}\nd: {<<: [*b, *a]}"
    values = yaml_file.parse(text, "job")[0]
    assert (values["c"], values["d"]) == ({"x": "1"}, {"x": "2"})


@settings(max_examples=100)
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


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lewm", "cosmos", "navdreams", "gaussian", "vq"])
def test_the_job_files_in_deployments_run(tmp_path, out, name):
    path, overrides = ROOT / f"deployments/{name}.yaml", {"source.path": tmp_path / "source", "store": out}
    for dataset, spec in (datasets := load_job(path).datasets).items():
        options = {"output": spec.output} if name == "navdreams" else {}
        tiny = checkpoints.FAMILIES[name](tmp_path / dataset, **options)
        overrides[f"datasets.{dataset}.weights"] = tiny.dataset["weights"]
    (checkpoints.write_navdreams if name == "navdreams" else write_folders)(tmp_path / "source", tiny.episodes(3))
    report = latentmill.run(path, overrides=overrides)
    assert {key: dataset.encoded for key, dataset in report.datasets.items()} == dict.fromkeys(datasets, 1)


@pytest.mark.parametrize(("on_disk", "typed"), [("vid\u00e9os", "vide\u0301os"), ("vide\u0301os", "vid\u00e9os")])
def test_an_accent_finds_its_folder_however_it_is_composed(tmp_path, on_disk, typed):
    (tmp_path / on_disk).mkdir()
    job = {"source": {"path": tmp_path / typed}, "store": "out", "datasets": {"a": {"encoder": "vit"}}}
    assert load_job(job).source.path == str(tmp_path / on_disk)
