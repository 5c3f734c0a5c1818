"""VPT's Minecraft recordings: a video, and a JSON line of mouse and keyboard state for each of its frames."""

import io
import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from latentmill.core.episode import Episode, EpisodeRef
from latentmill.core.errors import describe
from latentmill.core.uris import FileInfo
from latentmill.filesystems import open_file, storage_of
from latentmill.sources.assemble import assemble
from latentmill.sources.damage import damaged, explained, incomplete
from latentmill.sources.filetypes import video
from latentmill.sources.formats.video_folders.side_files import json_leaves
from latentmill.sources.source import Source
from latentmill.sources.tree import Tree, stem

_DEGREES_PER_PIXEL = 0.15
_MOUSE_BUTTONS = {0: "attack", 1: "use", 2: "pickItem"}
_KEYS = {
    "key.keyboard.w": "forward",
    "key.keyboard.s": "back",
    "key.keyboard.a": "left",
    "key.keyboard.d": "right",
    "key.keyboard.space": "jump",
    "key.keyboard.left.shift": "sneak",
    "key.keyboard.left.control": "sprint",
    "key.keyboard.e": "inventory",
    "key.keyboard.q": "drop",
    "key.keyboard.f": "swapHands",
    "key.keyboard.escape": "ESC",
    **{f"key.keyboard.{slot}": f"hotbar.{slot}" for slot in range(1, 10)},
}
_VARYING = ("inventory", "stats")
_VARIES = "Its size and keys change from line to line, which is not supported."


class Vpt(Source):
    looks_for = "VPT's .mp4 files, each with a .jsonl of mouse and keyboard state"

    @staticmethod
    def recognises(tree: Tree) -> bool:
        videos = set(map(stem, tree.ending(".mp4")))
        logs = sorted(name for name in tree.ending(".jsonl") if stem(name) in videos)
        files = [tree.files[name] for name in logs[:3]] or list(_log_of_one_video(tree))
        return any(map(_has_input_state, files))

    def episodes(self, tree: Tree) -> Iterator[EpisodeRef]:
        self.known_files.update(tree.ending("-options.json", ".zip"))  # the game's settings and its saved world
        videos = {stem(name): file for name, file in tree.ending(".mp4").items()}
        logs = {stem(name): file for name, file in tree.ending(".jsonl").items()}
        logs |= dict(zip(videos, _log_of_one_video(tree), strict=False))
        for name in videos.keys() | logs.keys():
            files = tuple(own[name] for own in (videos, logs) if name in own)
            absent = ".jsonl" if name in videos else ".mp4"
            problem = f"{files[0].uri} has no {absent} beside it. Restore that file." if len(files) < 2 else None
            yield EpisodeRef(name, files, problem=problem, files_missing=bool(problem))

    def read(self, ref: EpisodeRef) -> Episode:
        camera, log = video.all_frames(ref.files[0]), ref.files[1]
        with explained(log):
            content, skipped = _columns(log, self.spec.columns or ())
        if abs((lines := len(content["action.camera"])) - camera.count) > 1:
            raise incomplete(f"{log.uri} has {lines} lines for {camera.count} frames, so it or the video is incomplete")
        rows = {key: values[: camera.count] for key, values in content.items()}
        return assemble(self.spec, rows, log.uri, {"frames": lambda: camera}, skipped=skipped)


def _log_of_one_video(tree: Tree) -> Iterator[FileInfo]:
    return (file for file in tree.beside.values() if tree.is_one_file and file.uri.endswith(".jsonl"))


def _has_input_state(log: FileInfo) -> bool:
    with suppress(FileNotFoundError):
        head = storage_of(log.uri).read(log.uri, 0, 2**16)
        return all(key in head for key in (b'"mouse"', b'"newButtons"', b'"keyboard"', b'"hotbar"'))
    return False


def _columns(log: FileInfo, named: tuple[str, ...]) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """MineRL's actions and every value that all lines have, and the reason for each value that is left out."""
    lists: dict[str, list[Any]] = defaultdict(list)
    dropped = [key for key in _VARYING if not any(name.startswith(key) for name in named)]
    for line in _lines(log):
        for key, value in json_leaves({key: value for key, value in line.items() if key not in dropped}):
            lists[key].append(value)
    rows = len(lists["mouse.dx"])
    needed = ("mouse.dx", "mouse.dy", "mouse.buttons", "mouse.newButtons", "keyboard.keys", "hotbar")
    if not rows or any(len(lists[key]) != max(map(len, lists.values())) for key in needed):
        raise damaged(log, "it does not have the mouse, keyboard and hotbar state on every line")
    plain = {key: values for key, values in lists.items() if not isinstance(values[0], list)}
    content = {key: np.array(values) for key, values in plain.items() if len(values) == rows}
    skipped = dict.fromkeys(plain.keys() - content.keys(), "It is missing from some lines.")
    return _actions(lists) | content, skipped | dict.fromkeys(dropped, _VARIES)


def _lines(log: FileInfo) -> Iterator[dict[str, Any]]:
    # Typed characters may be in any encoding, and must not fail the episode.
    with io.TextIOWrapper(open_file(log), "utf-8-sig", "replace") as file:
        for number, line in enumerate(file, 1):
            try:
                yield from [json.loads(line)] if line.strip() else []
            except ValueError as error:
                raise damaged(log, f"line {number} is not valid JSON ({describe(error)})") from None


def _actions(lists: dict[str, list[Any]]) -> dict[str, np.ndarray]:
    pressed = {
        name: np.array([code in down for down in lists[key]])
        for key, names in (("keyboard.keys", _KEYS.items()), ("mouse.buttons", _MOUSE_BUTTONS.items()))
        for code, name in names
    }
    # A recording may start with attack stuck down. It is stuck until the player presses it again.
    first, *later = lists["mouse.newButtons"]
    if first == [0]:
        pressed["attack"][: next((row for row, new in enumerate(later, 1) if 0 in new), None)] = False
    # The mouse wheel is not recorded as a key, so a change of slot counts as a press of that slot's key.
    slots = lists["hotbar"]
    for row in np.flatnonzero(np.diff(slots)) + 1:
        pressed[f"hotbar.{slots[row] + 1}"][row] = True
    camera = np.array([lists["mouse.dy"], lists["mouse.dx"]]).T * _DEGREES_PER_PIXEL
    buttons = {f"action.{name}": values.astype(np.uint8) for name, values in pressed.items()}
    return {"action.camera": np.ascontiguousarray(camera, np.float32), **buttons}
