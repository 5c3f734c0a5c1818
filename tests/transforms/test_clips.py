from collections import defaultdict

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from latentmill.core.alignment import clip_spans
from latentmill.core.specs import ClipSpec
from latentmill.transforms.clips import ClipCutter


@settings(max_examples=200)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=9), st.integers(1, 12), st.integers(1, 14), st.integers(1, 3))
def test_clips_come_whole_and_one_after_another_whatever_the_chunks(chunks, frames, hop, stride):
    numbers = np.arange(sum(chunks))
    spans = clip_spans(len(numbers), ClipSpec(frames=frames, hop=hop, stride=stride))
    cutter, clips, order = ClipCutter(spans), defaultdict(list), []
    for chunk in np.split(numbers, np.cumsum(chunks)[:-1]):
        for clip, part in cutter.add(chunk.tolist(), chunk):
            clips[clip] += part.tolist()
            order.append(clip)
        assert sum(len(kept) for _, kept in cutter._kept) < frames * stride + max(chunks)
    assert list(clips.values()) == [list(span) for span in spans]
    assert order == sorted(order)
