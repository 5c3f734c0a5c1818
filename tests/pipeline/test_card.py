"""The dataset's card, as huggingface_hub and a Markdown parser read it."""

import pytest
import yaml
from huggingface_hub import DatasetCard
from markdown_it import MarkdownIt

import latentmill
from latentmill.core.errors import MachineError
from latentmill.store.folder import Folder
from support.calls import SUMS, command, files_below, job, run
from support.data import draw, write_folders

PARAGRAPHS = [
    "---",
    "# a <b>c</b> *d* [e](f) ![g](h) `i` | &amp; \\",
    "- é_f_",
    "1. x",
    "```",
    "<!-- y",
    "license: mit",
]


@pytest.fixture
def source(tmp_path):
    return write_folders(tmp_path / "source", [draw(4) | {"a|*b*": draw(4)["state"]}])


def blocks_of(card):
    """The words of each paragraph, heading and cell, and the code blocks. Any markup inside the first fails."""
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(card.text)
    inline = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in inline for child in children} == {"text"}
    words = ["".join(child.content for child in children) for children in inline]
    return words, {token.info: token.content for token in tokens if token.type == "fence"}


def test_it_describes_the_dataset_and_keeps_text_as_text(tmp_path, source, out):
    (weights := tmp_path / "weights.pt").write_text("1")
    keys = {"description": "\n\n".join(PARAGRAPHS), "license": "ours: *all* rights\n---\nx", "weights": weights}
    private = {"options": {"seconds_per_frame": 0}, "code": str(tmp_path), "resize": 8}
    run(job(source, out, SUMS | keys | private | {"extra": {"first": SUMS | private | {"frames": 0}}}))
    card = DatasetCard.load(out / "set/README.md")
    assert (card.data.license, card.data.pretty_name) == ("other", "set")
    words, code = blocks_of(card)
    assert words[1 : 1 + len(PARAGRAPHS)] == PARAGRAPHS
    assert {"Licence: ours: *all* rights --- x", "a|*b*", "latents.frames", "(3,)"} <= set(words)
    assert str(tmp_path) not in card.content
    assert "seconds_per_frame" not in card.content
    recipe, names = yaml.safe_load(code["yaml"]), {}
    exec(code["python"].replace("path/to/this/folder", str(out / "set")), names)
    assert (recipe["hash"], recipe["resize"], len(names["windows"])) == (names["cache"].recipe["hash"], [8, 8], 3)


def test_new_keys_encode_nothing_and_gc_keeps_the_card(source, store):
    folder = Folder(f"{store}/set")
    run(job(source, store))
    for license in ("CC-BY-4.0", "mit", None):
        report = run(job(source, store, SUMS | {"license": license}))
        assert (report.encoded, report.version, report.published) == (0, 1, False)
        assert command("gc", folder.uri, "--keep", 1, "--keep-days", 0).exit_code == 0
        assert DatasetCard(folder.read_card().decode()).data.license == (license and license.lower())


def test_a_readme_that_the_user_wrote_or_edited_stays(source, out):
    run(job(source, out))
    readme = out / "set/README.md"
    for text in (readme.read_text().replace("# set", "# Mine"), "Mine", ""):
        readme.write_text(text)
        report = run(job(source, out, SUMS | {"description": f"{len(text)} cups"}))
        assert readme.read_text() == text
        assert any("README.md is yours" in warning for warning in report.warnings)


def test_a_card_that_could_not_be_written_is_written_by_the_next_run(source, out, monkeypatch):
    def refuse(*_, **__):
        raise MachineError("No right to write.")

    settings = job(source, out, SUMS | {"description": "Cups"})
    with monkeypatch.context() as patch:
        patch.setattr(Folder, "write_card", refuse)
        assert "The dataset's card was not written. No right to write." in run(settings).warnings
    assert len(latentmill.open(out / "set")) == 1
    run(settings)
    assert "Cups" in (out / "set/README.md").read_text()
    before = files_below(out)
    run(settings)
    assert files_below(out) == before
