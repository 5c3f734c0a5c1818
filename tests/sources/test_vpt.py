import numpy as np
import pytest

from support.calls import NUMBERS, counts, job, run
from support.containers import vpt, vpt_line
from support.formats import counting, write_json


def with_lines(root, lines, frames=None):
    write_json(vpt(root, counting(frames or len(lines))) / "player-0.jsonl", lines)
    return root


def presses(episode):
    buttons = {key[8:]: values for key, values in episode.items() if key[:8] == "actions." and values.ndim == 1}
    assert len(buttons) == 23
    return {name: np.flatnonzero(values).tolist() for name, values in buttons.items() if values.any()}


def test_keys_and_buttons_become_minerl_actions(tmp_path, read):
    lines = [
        vpt_line(["w", "left.shift"], hotbar=2),
        vpt_line(["w", "f3", "e"], buttons=[0, 1], new=[0, 1], hotbar=2),
        vpt_line(["9"], buttons=[2], hotbar=2),
        vpt_line(hotbar=4),
    ]
    expected = {"forward": [0, 1], "sneak": [0], "inventory": [1], "attack": [1], "use": [1], "pickItem": [2]}
    found = read(with_lines(tmp_path, lines))
    assert presses(found.episodes["player-0"]) == expected | {"hotbar.9": [2], "hotbar.5": [3]}
    assert found.unread.keys() == {"inventory", "stats"}


def test_an_attack_that_is_stuck_at_the_start_is_not_a_press(tmp_path, read):
    lines = [vpt_line(buttons=[0], new=new) for new in ([0], [], [1], [0], [])]
    assert presses(read(with_lines(tmp_path, lines)).episodes["player-0"]) == {"attack": [3, 4]}


@pytest.mark.parametrize(("lines", "rows"), [(3, None), (4, 4), (6, 5), (7, None)])
def test_lines_and_frames_may_differ_by_one(tmp_path, read, lines, rows):
    found = read(with_lines(tmp_path, [vpt_line(pitch=n) for n in range(lines)], frames=5))
    if rows:
        assert found.episodes["player-0"]["actions.camera"][:, 0].tolist() == list(range(rows))
    else:
        assert f"has {lines} lines for 5 frames" in found.failed["player-0"]


def test_typed_text_in_another_encoding_is_no_fault(tmp_path, read):
    log = vpt(tmp_path, counting(2)) / "player-0.jsonl"
    log.write_bytes(log.read_bytes().replace(b'"chars": ""', '"chars": "é"'.encode("cp1252")))
    assert read(tmp_path).numbers == {"player-0": [0, 1]}


def test_a_file_without_its_partner_fails(tmp_path, read):
    vpt(tmp_path, counting(2, 2, 2))
    (tmp_path / "player-0.mp4").unlink()
    (tmp_path / "player-1.jsonl").unlink()
    found = read(tmp_path)
    assert "player-0.jsonl has no .mp4" in found.failed["player-0"]
    assert "player-1.mp4 has no .jsonl" in found.failed["player-1"]
    assert read(tmp_path / "player-2.mp4").episodes["player-2"]["actions.camera"].tolist() == [[4, -4], [5, -5]]


def test_latents_that_were_encoded_as_loose_videos_are_kept(tmp_path, out):
    source = vpt(tmp_path / "source", counting(3, 4))
    run(job(source, out, NUMBERS, format="videos"))
    assert counts(run(job(source, out, NUMBERS))) == (0, 2, 0, 0)
