"""The stamps table's stored spellings, which are part of format 1."""

import pyarrow as pa
import pytest

from latentmill.core import RELEASE
from latentmill.store.stamps import EpisodeStatus, Stamp, StampTable


def table_of(*stamps):
    names = [str(number) for number in range(len(stamps))]
    return StampTable(pa.table({"episode": names, "stamp": list(stamps), "file": [f"file {name}" for name in names]}))


@pytest.mark.parametrize(
    ("stored", "status", "is_current"),
    [
        ("abc", EpisodeStatus.PUBLISHED, True),
        (f"abc failed in {RELEASE}", EpisodeStatus.FAILED, True),
        ("abc failed in 0.0.1", EpisodeStatus.FAILED, False),
        ("abc misfit", EpisodeStatus.PROVISIONAL, True),
        ("misfit", EpisodeStatus.PROVISIONAL, False),
        ("abc left out", EpisodeStatus.LEFT_OUT, True),
        ("abc not yet invented", EpisodeStatus.PUBLISHED, False),
    ],
)
def test_a_stored_stamp_is_read_as_its_status_and_written_back_the_same(stored, status, is_current):
    table = table_of(stored)
    [stamp] = table.outside().values()
    assert (stamp.status, stamp.is_current("abc"), stamp.is_current("abd")) == (status, is_current, False)
    assert table.count_published() == (status is EpisodeStatus.PUBLISHED)
    is_tried_again = status is EpisodeStatus.PROVISIONAL or stored == "abc failed in 0.0.1"
    assert table.finished_groups(set()) == (set() if is_tried_again else {"file 0"})
    assert StampTable.holding({"0": stamp}).table["stamp"].to_pylist() == [stored]


def test_a_failure_records_its_release():
    stamps = {status.name: Stamp.of("abc", status) for status in EpisodeStatus}
    stored = StampTable.holding(stamps).table["stamp"].to_pylist()
    assert stored == ["abc", f"abc failed in {RELEASE}", "abc misfit", "abc left out"]
