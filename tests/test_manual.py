"""The manual's commands and code, page by page, in a folder where the demo has run."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest

from latentmill.pipeline.planning.jobs import load_job
from support import formats
from support.calls import command
from support.needs import ROOT, hub_model

pytestmark = pytest.mark.slow
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(<!-- (?:run by|not run): .+ -->\n)?```(sh|python|yaml)\n((?s:.*?))```")


@pytest.fixture(scope="module")
def after_the_demo(tmp_path_factory):
    hub_model("facebook/dinov2-small")
    folder = tmp_path_factory.mktemp("manual")
    result = subprocess.run([sys.executable, "-m", "latentmill", "demo"], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Starting temporary server on http://127.0.0.1" in result.stderr
    assert "(24, 384)" in result.stdout
    shutil.copytree(ROOT / "examples", folder / "examples")
    formats.lerobot_v2(folder / "my_episodes", formats.counting(10, 11, sizes=[(64, 96)]))
    return folder


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_example_runs_and_every_link_leads_somewhere(after_the_demo, tmp_path, monkeypatch, page):
    monkeypatch.chdir(shutil.copytree(after_the_demo, tmp_path / "copy"))
    names = {}
    for exempt, language, code in BLOCK.findall(page.read_text()):
        if language == "yaml":
            name = re.match(r"# (\S+)|", code)[1] or "unnamed.yaml"
            (tmp_path / "copy" / name).write_text(code)
            assert load_job(name).datasets
        elif language == "python" and not exempt:
            exec(code, names)
        for line in code.splitlines() if language == "sh" and not exempt else ():
            program, *arguments = shlex.split(line, comments=True)
            result = command(*arguments)
            assert (program, result.exit_code) == ("latentmill", 0), f"{line}\n{result.stderr}"

    for path, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), target
        headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_gpu_check_passes_at_a_small_size():
    result = subprocess.run([sys.executable, "-m", "benchmarks.gpu.run"], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("| yes |") == 14  # ten families, and four kinds of colour
    assert result.stdout.count("| latentmill |") == 2
