"""Making a report as a user does, and made robots for its alignment check."""

import base64
import gzip
import io
import json
import re

import numpy as np
from PIL import Image

from latentmill.checking.sample import SampledEpisode
from latentmill.store.records import EpisodeRecord, Field, Slice
from support.calls import command, job, run
from support.data import write_folders

THUMBNAIL = {"encoder": "python", "factory": "support.models:thumbnail"}
MOVES = ("jitter", "walk", "hand", "smooth", "sines", "jumps", "splines")


def reported(uri, page, *options):
    result = command("report", uri, "--out", page, "--json", *options)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def findings(tmp_path, episodes, **source):
    report = run(job(write_folders(tmp_path / "source", episodes), tmp_path / "out", THUMBNAIL, **source))
    shown = reported(report.uri, tmp_path / "a.html")
    assert shown["warnings"][: len(report.warnings)] == report.warnings
    return shown


def players_in(page):
    """The data that the page's script plays, by episode, with each screen as its lists of frames and pictures."""
    found = map(json.loads, re.findall('<script type="application/json">(.*?)</script>', page.read_text()))
    return {player["id"]: player | {"screens": list(map(_as_lists, player["screens"]))} for player in found}


def _as_lists(shots):
    lists = zip(("frames", "seen", "decoded", "psnrs"), zip(*shots, strict=True), strict=True)
    return {name: [value for value in values if value is not None] for name, values in lists}


def table_in(page):
    """The rows of the page's table, by episode."""
    packed = re.search('<script type="application/gzip">(.*?)</script>', page.read_text())[1]
    columns = {each["name"]: each["values"] for each in json.loads(gzip.decompress(base64.b64decode(packed)))}
    return {name: {key: own[row] for key, own in columns.items()} for row, name in enumerate(columns["episode"])}


def pixels_of(uri):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))).convert("RGB"))


def later(values, rows):
    """Store each value so many rows later, repeating the first or the last."""
    return values[np.clip(np.arange(len(values)) - rows, 0, len(values) - 1)]


def commands(random, moves, rows, width):
    time = np.arange(rows)

    def filtered(kernel):
        noise = random.normal(size=(width, rows + len(kernel) - 1))
        return np.stack([np.convolve(own, kernel / np.linalg.norm(kernel), "valid") for own in noise], 1)

    if moves == "jitter":
        return random.normal(size=(rows, width))
    if moves == "walk":
        return 0.1 * random.normal(size=(rows, width)).cumsum(0)
    if moves == "hand":
        return 0.04 * filtered(0.85 ** np.arange(40)).cumsum(0)
    if moves == "smooth":
        return filtered(np.exp(-np.square(np.arange(-30, 31) / random.uniform(2, 8)) / 2))
    if moves == "sines":
        return np.sin(time[:, None, None] * random.uniform(0.02, 0.4, (width, 3)) + random.uniform(0, 6, 3)).sum(-1)
    points, part = random.normal(size=(rows // 20 + 2, width)), (time % 20 / 20)[:, None]
    if moves == "jumps":
        return points[time // 20]
    return points[time // 20] + np.diff(points, axis=0)[time // 20] * (10 * part**3 - 15 * part**4 + 6 * part**5)


def robot(seed, moves, control="target"):
    """Each episode's actions and measured state, from a robot of random size, delay, inertia and sensor noise.

    `control` is `target` (a position), `relative` (the measured state plus a step), `correcting` (a velocity towards a
    goal), or `unrelated`.
    """
    random = np.random.default_rng(seed)
    width, rows, delay = random.integers(1, 8), random.integers(100, 300), random.integers(2)
    gain, agility, sensor = random.uniform(0.1, 1), random.choice([1, random.uniform(0.3, 1)]), random.uniform(-4, -1)
    episodes = []
    for _ in range(random.integers(2, 7)):
        actions, state, velocity = commands(random, moves, rows, width), np.zeros((rows, width)), 0
        noise = random.normal(0, 10**sensor, state.shape)
        followed = commands(random, moves, rows, width) if control == "unrelated" else actions
        for row in range(rows - 1):
            if control == "relative":
                actions[row] = state[row] + noise[row] + 0.1 * actions[row]
            elif control == "correcting":
                actions[row] = 0.3 * (actions[row] - state[row] - noise[row])
            pull = followed[max(row - delay, 0)] - (0 if control == "correcting" else state[row])
            velocity = (1 - agility) * velocity + agility * gain * pull
            state[row + 1] = state[row] + velocity
        episodes.append({"actions": actions.astype("f4")[:-1], "state": (state + noise).astype("f4")[:-1]})
    return episodes


def sample_from(episodes):
    """A report's sample of these columns, with latents that tell nothing."""
    roles = {"actions": "actions", "state": "column", "latents.a": "latent", "steps": "steps"}
    sample = []
    for number, columns in enumerate(episodes):
        rows = len(columns["actions"])
        fields = columns | {"latents.a": np.zeros((rows, 1), "f4"), "steps": np.arange(rows)}
        slices = {
            name: Slice(Field(roles[name], x.dtype.name, x.shape[1:]), "", 0, x.nbytes, 0, len(x), 0, "", "rows")
            for name, x in fields.items()
        }
        record = EpisodeRecord(str(number), str(number), 0, rows, 1, "", None, None, slices, [], [], None)
        sample.append(SampledEpisode(record, fields))
    return sample
