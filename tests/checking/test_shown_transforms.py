import json
import shutil

import numpy as np
import pytest
import yaml

from latentmill.cache.pixel_lists import FAMILY_INPUTS
from latentmill.store.version import Version
from latentmill.transforms.model_input import ModelInput
from support import checkpoints
from support.calls import IDENTITY, command, job, publish, run
from support.data import draw, draw_many, write_folder, write_folders


def shown_keys(uri):
    return yaml.safe_load(command("show", uri).stdout.split("\n\n")[1])


def test_the_shown_list_gives_the_same_latents_and_needs_no_weights(tmp_path):
    tiny = checkpoints.vit(tmp_path / "model")
    source = write_folders(tmp_path / "source", draw_many(2, size=(40, 57)))
    short = publish(source, tmp_path / "short", tiny.dataset | {"fit": "crop"})
    write_folder(source / "ep_1", draw(1, size=(40, 57)))
    again = run(job(source, tmp_path / "short", tiny.dataset | {"fit": "crop"}))
    listed = publish(source, tmp_path / "listed", tiny.dataset | (keys := shown_keys(short.uri)))
    np.testing.assert_array_equal(listed[0]["latents"], short[0]["latents"])
    shutil.rmtree(tmp_path / "model")
    assert (again.encoded, shown_keys(again.uri)) == (1, keys)
    assert json.loads(command("show", short.uri, "--json").stdout)["transforms"] == keys["transforms"]


def test_each_camera_s_list_is_shown(tmp_path, out):
    frames = draw(2)["frames"]
    source = write_folders(tmp_path / "source", [draw(2) | {"on": frames, "b": frames}])
    keys = {"crop": [0, 0, 8, 8], "cameras": {"on": {"transforms": ["round"]}, "b": {}}}
    cache = publish(source, out, IDENTITY | keys, cameras=["on", "b"])
    assert shown_keys(cache.uri) == {"transforms": [{"crop": [0, 0, 8, 8]}], "cameras": keys["cameras"]}


def test_without_the_record_it_takes_local_weights_or_says_what_is_missing(tmp_path, out, monkeypatch):
    tiny, source = checkpoints.vit(tmp_path / "model"), write_folders(tmp_path / "source", draw_many(2))
    recorded = publish(source, tmp_path / "new", tiny.dataset)
    monkeypatch.setattr(ModelInput, "as_record", lambda self: None)
    old = publish(source, out, tiny.dataset)
    assert (old.recipe["hash"], shown_keys(old.uri)) == (recorded.recipe["hash"], shown_keys(recorded.uri))
    shutil.rmtree(tmp_path / "model")
    assert "are not on this machine" in command("show", old.uri).stdout


@pytest.mark.parametrize("family", FAMILY_INPUTS)
def test_a_family_s_listed_input_is_its_model_s(tmp_path, out, family):
    tiny = checkpoints.FAMILIES[family](tmp_path / "model")
    cache = publish(write_folders(tmp_path / "source", tiny.episodes(1)), out, tiny.dataset)
    assert Version.named(cache.uri).manifest.recipe.model_input == FAMILY_INPUTS[family].as_record()
