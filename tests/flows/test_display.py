"""The text and the commands that the UI shows, with no server."""

import json
import pickle
import re
import shlex
from html import unescape

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from latentmill.core.errors import BlockedError, JobError
from latentmill.core.messages import printable
from latentmill.core.report import DatasetReport, Failure, Fix, RunReport
from latentmill.flows import markdown
from latentmill.flows.commands import Commands
from latentmill.flows.failures import failure_table, read_since
from latentmill.flows.overview import overview_key
from latentmill.tasks.wording import plain, worded_for_prefect
from support.needs import ROOT

PIECES = [*"`*_~|\\<>&#![]() ab\n'\"$", "<img src=x>", "&amp;", "[a](b)", "**"]
NAMES = st.lists(st.sampled_from(PIECES), min_size=1).map(lambda pieces: f"x{''.join(pieces)}x")


def rendered(text):
    """The tags, and the text that a reader sees."""
    page = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(text)
    return set(re.findall(r"<(\w+)", page)), unescape(re.sub("<[^>]*>", "", page)).strip()


def failing(*names):
    return [Failure(episode=name, stage="read", reason="") for name in names]


def parameters_of(command):
    pairs = (word.partition("=") for word in shlex.split(command)[5::2])
    return {name: json.loads(value) for name, _, value in pairs}


@given(NAMES)
def test_a_name_stays_text(name):
    shown = printable(name)
    assert rendered(markdown.text(name)) == ({"p"}, shown)
    assert rendered(markdown.table(["h"], [[markdown.message(f"Check {name} now", [name])]]))[1].endswith(
        f"Check {shown} now"
    )
    assert plain(f"Check {name} and `key` now", [name]) == f"Check {name} and “key” now"
    since = {name: "2031-01-01 02:00 UTC"}
    assert read_since(failure_table(failing(name), since), failing(name)) == since
    block, form = markdown.commands(Commands("a b", {}).retry(failing(name)))
    assert json.loads(rendered(form)[1].partition("set episodes to ")[2].removesuffix(".")) == [name]
    assert parameters_of(rendered(block)[1].splitlines()[-1]) == {"episodes": [name]}


def test_our_own_backticks_never_show():
    reason = "s3://lab/day_0/a.h5 is truncated (eof = 5). Set `source.min_age`, or list it (`source.exclude`)."
    assert rendered(markdown.message(reason)) == ({"p", "code"}, reason.replace("`", ""))
    assert plain(reason) == re.sub("`(.*?)`", r"“\1”", reason)


@pytest.mark.parametrize(
    ("fix", "flag", "parameter"),
    [
        (
            Fix("To go on", "force", True),
            "--force",
            '“true” in the parameter “force” and ["(all)"] in the parameter “episodes”',
        ),
        (Fix("To go on", "as_name"), "--as NAME", '"NAME" in the parameter “as_name”'),
        (Fix("To go on", "store", "a b"), "--set 'store=a b'", '{"store": "a b"} in the parameter “overrides”'),
    ],
)
def test_the_command_line_and_the_flow_each_word_a_fix(fix, flag, parameter):
    error = pickle.loads(pickle.dumps(JobError("Episode --as NAME fails.", fixes=[fix])))
    assert str(error) == f"Episode --as NAME fails. To go on, run with {flag}."
    with pytest.raises(JobError), worded_for_prefect():
        raise error
    assert str(error) == f"Episode --as NAME fails. To go on, run with {parameter}."


def test_no_message_of_a_run_advises_a_flag():
    paths = [path for name in ("pipeline", "validation") for path in (ROOT / "src/latentmill" / name).rglob("*.py")]
    lines = [line for path in paths for line in path.read_text().splitlines()]
    assert any("Fix(" in line for line in lines)
    assert [line for line in lines if re.search("--(set|as|force|device|json|episodes|batch|limit|dry)", line)] == []


@pytest.mark.parametrize("names", [[f"day_{n}/{n}" for n in range(100_000)], ["x" * 600_000]], ids=["many", "long"])
def test_the_retry_command_stays_short(names):
    given = {"force": True, "as_name": "trial", "overrides": {"checks.max_failed": 9}}
    [command] = Commands("nightly", given).retry(failing(*names))
    assert parameters_of(command.line) == {"as_name": "trial", "episodes": ["(failed)"]}


def test_one_command_gets_all_datasets_of_a_blocked_run_through_with_its_own_parameters():
    given = {"limit_episodes": 5, "overrides": {"source.exclude": "3"}}
    fixes = {
        "a": [Fix("To keep them", "as_name"), Fix("To lose them", "checks.max_removed", "100%")],
        "b": [Fix("To publish the others", "checks.max_failed", "100%")],
    }
    datasets = {name: DatasetReport(name, 1, blocked="No.", fixes=own) for name, own in fixes.items()}
    error = BlockedError.of(RunReport(datasets, 0))
    assert str(error).endswith("anyway, run with --set checks.max_removed=100% --set checks.max_failed=100%.")
    renamed, anyway, again = (parameters_of(own.line) for own in Commands("nightly", given).after_block(error.fixes))
    assert (renamed, again) == (given | {"as_name": "trial"}, given)
    assert anyway["overrides"] == {"source.exclude": "3", "checks.max_removed": "100%", "checks.max_failed": "100%"}


def test_datasets_whose_names_look_alike_have_their_own_overviews():
    keys = {overview_key(uri) for uri in ("s3://a/Wan_2", "s3://a/wan-2", "s3://b/wan-2", "s3://a/数据", "s3://a/集")}
    assert len(keys) == 5
    assert all(re.fullmatch("[a-z0-9-]+", key) for key in keys)
