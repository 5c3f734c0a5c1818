"""Frames and actions that carry their own row number show whether they are still beside each other."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from latentmill.core.statistics import Moments, Quantiles
from latentmill.store.version import Version
from support.calls import SUMS, publish
from support.data import write_folders


@pytest.mark.slow
@settings(max_examples=120)
@given(
    frames=st.integers(1, 30),
    rate=st.integers(1, 3),
    frame_stride=st.integers(1, 3),
    time_stride=st.integers(1, 4),
    direction=st.sampled_from(["leaving", "arriving"]),
    clip=st.none() | st.fixed_dictionaries({"frames": st.integers(1, 9), "hop": st.integers(1, 9)}),
    spare_rows=st.integers(0, 3),
    nan_padded=st.booleans(),
)
def test_the_actions_between_two_latents_lead_from_one_to_the_other(
    frames, rate, frame_stride, time_stride, direction, clip, spare_rows, nan_padded
):
    spare_rows, shift = min(spare_rows, rate), int(direction == "arriving")
    actions = np.arange((frames - 1) * rate + spare_rows, dtype=np.float64) + (shift and not spare_rows)
    if nan_padded and spare_rows:
        actions[0 if shift else -1] = np.nan
    pictures = np.zeros((frames, 16, 16, 3), np.uint8)
    pictures[:, 0, 0] = np.arange(frames)[:, None]
    episode = {"frames": pictures, "actions": actions, "number": np.arange(frames)}
    video = {"factory": "support.models:video_sums", "options": {"stride": time_stride}, "time_stride": time_stride}
    dataset = SUMS | {"clip": clip} | (video if time_stride > 1 else {})
    keys = {"alignment": direction, "rows_per_frame": rate, "frame_stride": frame_stride}

    with tempfile.TemporaryDirectory() as scratch:
        cache = publish(write_folders(Path(scratch, "source"), [episode]), scratch, dataset, **keys)
        covered = set()
        for stored, row in zip(cache, Version.named(cache.uri).records, strict=True):
            seen, steps = stored["latents"][:, 0].astype(int), stored["steps"]
            np.testing.assert_array_equal(steps, (seen - row.first_frame) * rate)
            np.testing.assert_array_equal(stored["number"][steps // rate], seen)
            assert len(seen) == 1 + np.ceil((row.length - 1) / time_stride)
            assert not np.isnan(stored["actions"]).any()
            start = shift - row.slices["actions"].first_row
            for index in range(len(seen) - 1):
                between = stored["actions"][steps[index] + start : steps[index + 1] + start]
                assert between.tolist() == list(range(seen[index] * rate + shift, seen[index + 1] * rate + shift))
            covered.update(range(seen[0], seen[-1] + 1, frame_stride))
        if not clip or clip["hop"] <= clip["frames"]:
            assert covered == set(range(0, frames, frame_stride))


@settings(max_examples=100)
@given(
    arrays(np.uint8, (30, 2, 3)) | arrays(np.float32, (30, 3), elements=st.floats(1e6, 1e6 + 8, width=32)),
    st.lists(st.integers(0, 30), max_size=4),
)
def test_statistics_of_parts_merge_into_those_of_the_whole(values, cuts):
    first, *rest = parts = np.split(values, sorted(cuts))
    moments, quantiles = sum(map(Moments.of, rest), Moments.of(first)), Quantiles()
    for part in parts:
        quantiles.add(part)
    whole = values.reshape(-1, 3).astype(np.float64)
    expected = whole.mean(0), whole.var(0), whole.min(0), whole.max(0)
    np.testing.assert_allclose(
        (moments.mean, moments.variance, moments.min, moments.max), expected, rtol=1e-7, atol=1e-9
    )
    np.testing.assert_allclose(quantiles.result(), np.quantile(whole, [0.01, 0.99], axis=0), rtol=1e-12, atol=1e-12)
