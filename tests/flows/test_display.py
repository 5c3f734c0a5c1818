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

from latentmill.core.errors import JobError
from latentmill.core.messages import printable
from latentmill.core.report import DatasetReport, Failure, Fix
from latentmill.flows import markdown
from latentmill.flows.commands import Commands
from latentmill.flows.overview import overview_key
from latentmill.tasks import fixes_as_parameters
from support.needs import ROOT

PIECES = [*"`*_~|\\<>&#![]() ab\n'\"$", "<img src=x>", "&amp;", "[a](b)", "**"]
NAMES = st.lists(st.sampled_from(PIECES), min_size=1).map(lambda pieces: f"x{''.join(pieces)}x")


def rendered(text):
    """The tags, and the text that a reader sees."""
    page = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(text)
    return set(re.findall(r"<(\w+)", page)), unescape(re.sub("<[^>]*>", "", page)).strip()


def failing(*names, **keys):
    return DatasetReport("uri", 1, failed=[Failure(episode=n, stage="read", reason="") for n in names], **keys)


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
    tags, text = rendered(markdown.cell(name, [name]))
    assert (tags <= {"p", "code"}, text) == (True, shown)
    [block] = markdown.commands(Commands("a b", {}).of(failing(name)))
    assert parameters_of(rendered(block)[1].splitlines()[-1]) == {"episodes": [name]}


def test_our_own_backticks_never_show():
    reason = "s3://lab/day_0/a.h5 is truncated (eof = 5). Set `source.min_age`, or list it (`source.exclude`)."
    assert rendered(markdown.message(reason)) == ({"p", "code"}, reason.replace("`", ""))
    assert markdown.cell(reason) == re.sub("`(.*?)`", r"“\1”", reason)


@pytest.mark.parametrize(
    ("fix", "flag", "parameter"),
    [
        (Fix("To go on", "force", True), "--force", "the parameter `force`"),
        (Fix("To go on", "as_name"), "--as NAME", "the parameter `as_name`"),
        (Fix("To go on", "store", "a b"), "--set 'store=a b'", '`{"store": "a b"}` in the parameter `overrides`'),
    ],
)
def test_the_command_line_and_the_flow_each_word_a_fix(fix, flag, parameter):
    error = pickle.loads(pickle.dumps(JobError("Episode --as NAME fails.", fixes=[fix])))
    assert str(error) == f"Episode --as NAME fails. To go on, run with {flag}."
    with pytest.raises(JobError), fixes_as_parameters():
        raise error
    assert str(error) == f"Episode --as NAME fails. To go on, run with {parameter}."


def test_no_message_of_a_run_advises_a_flag():
    paths = [path for name in ("pipeline", "validation") for path in (ROOT / "src/latentmill" / name).rglob("*.py")]
    lines = [line for path in paths for line in path.read_text().splitlines()]
    assert any("Fix(" in line for line in lines)
    assert [line for line in lines if re.search("--(set|as|force|device|json|episodes|batch|limit|dry)", line)] == []


@pytest.mark.parametrize("names", [[f"day_{n}/{n}" for n in range(100_000)], ["x" * 600_000]], ids=["many", "long"])
def test_the_retry_command_stays_short(names):
    [command] = (
        Commands("nightly", {"force": True, "as_name": "trial", "overrides": {"checks.max_failed": 9}})
        .of(failing(*names))
        .values()
    )
    assert parameters_of(command) == {"as_name": "trial", "episodes": ["(failed)"]}


def test_a_blocked_run_is_repeated_with_its_own_parameters():
    given = {"limit_episodes": 5, "overrides": {"source.exclude": "3"}}
    fixes = [Fix("To keep them", "as_name"), Fix("To lose them", "checks.max_removed", "100%")]
    report = failing(blocked="The first is episode --set checks.max_failed=100%.", fixes=fixes)
    again, anyway = map(parameters_of, Commands("nightly", given).of(report).values())
    assert (again, anyway) == (given, given | {"overrides": {"source.exclude": "3", "checks.max_removed": "100%"}})


def test_datasets_whose_names_look_alike_have_their_own_overviews():
    keys = {overview_key(uri) for uri in ("s3://a/Wan_2", "s3://a/wan-2", "s3://b/wan-2", "s3://a/数据", "s3://a/集")}
    assert len(keys) == 5
    assert all(re.fullmatch("[a-z0-9-]+", key) for key in keys)
