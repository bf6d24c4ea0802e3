"""The manual's code and commands run as they are written, give no warning, and print what it shows.

A `text` block after code or a command shows what that prints, and a line of "..." in it stands for any lines.
A `toml` or `csv` block is saved under the last file name before it.
"""

import contextlib
import io
import re
import shlex
import ssl
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import typer.main

import npm_toolkit as nt
from npm_toolkit.cli import app, main
from npm_toolkit.diagnostics.clustering import accuracy
from npm_toolkit.diagnostics.svd import captured_variance

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.S | re.M)
NUMBER = re.compile(r"(?<![\w.])-?\d+(?:,\d{3})*(?:\.\d*)?(?:e[-+]\d+)?")
# The oldest matplotlib that is supported calls deprecated functions of pyparsing.
pytestmark = pytest.mark.filterwarnings("error", "ignore:.* deprecated - use|.* argument is deprecated")


@pytest.fixture(autouse=True)
def repeatable_run_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fix_randomness(monkeypatch, 0)


def fix_randomness(monkeypatch, seed):
    """A reader's copy has no seed, so the test fixes the sources that unseeded code draws from."""
    default_rng = np.random.default_rng
    source = default_rng([seed, 1])
    monkeypatch.setattr(ssl, "RAND_bytes", source.bytes)
    monkeypatch.setattr(
        np.random, "default_rng", lambda seed=None: source.spawn(1)[0] if seed is None else default_rng(seed)
    )


def languages_on(page):
    return " ".join(block[1] for block in BLOCK.finditer(page.read_text("utf-8")))


def commands_in(block):
    return [line for line in block.replace("\\\n", "").splitlines() if line.startswith("npm-toolkit ")]


def run_command(line):
    command, _, target = line.partition(" > ")
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
        pytest.raises(SystemExit) as ended,
    ):
        main(shlex.split(command, comments=True)[1:])
    assert not ended.value.code, err.getvalue()
    assert "warning" not in err.getvalue().lower()
    if target:
        Path(target).write_text(out.getvalue(), "utf-8")
    return err.getvalue() + out.getvalue()


def follow(page, names):
    """Do what a page says, and yield each `text` block with what was printed in its place.

    Outside the tutorial, a command whose output is not shown needs the reader's own files, and is not run.
    """
    text = page.read_text("utf-8")
    blocks = list(BLOCK.finditer(text))
    for block, following in zip(blocks, [*blocks[1:], None], strict=True):
        language, body = block.groups()
        is_shown = following and following[1] == "text"
        if language in ("toml", "csv"):
            Path(re.findall(rf"`(\w+\.{language})`", text[: block.start()])[-1]).write_text(body, "utf-8")
        elif language == "python":
            with contextlib.redirect_stdout(io.StringIO()) as out:
                exec(compile(body, str(page), "exec"), names)
            if is_shown:
                yield following, out.getvalue()
        elif language == "sh" and (is_shown or page.stem == "tutorial"):
            for code in re.findall(r'^python -c "(.*)"$', body, re.M):
                exec(code, names)
            printed = "".join(map(run_command, commands_in(body)))
            if is_shown:
                yield following, printed


def numbers_in(text):
    return [float(number.replace(",", "")) for number in NUMBER.findall(text)]


def same_line(shown, printed):
    """Words and privacy budgets must be equal. Noise may move any other number by 0.1, or by 15%."""
    if "ε =" in shown:
        return shown.split() == printed.split()
    same_words = NUMBER.sub(" # ", shown).split() == NUMBER.sub(" # ", printed).split()
    return same_words and numbers_in(printed) == pytest.approx(numbers_in(shown), abs=0.1, rel=0.15)


def same_lines(shown, printed):
    if shown[:1] == ["..."]:
        return any(same_lines(shown[1:], printed[start:]) for start in range(len(printed) + 1))
    if not (shown and printed):
        return shown == printed
    return same_line(shown[0], printed[0]) and same_lines(shown[1:], printed[1:])


@pytest.mark.parametrize(
    ("shown", "same"),
    [
        ("PC1 0.72 1,040\nε = 1\nend", True),
        ("...\nε = 1\n...", True),
        ("PC1 0.72 1,040\nε = 1", False),
        ("PC2 0.72 1,040\n...", False),
        ("PC1 -0.72 1,040\n...", False),
        ("PC1 0.72 1,400\n...", False),
        ("...\nε = 1.01\nend", False),
    ],
)
def test_shown_output_may_differ_by_noise_alone(shown, same):
    assert same_lines(shown.splitlines(), ["PC1   0.7  1,000", "ε = 1", "end"]) == same


def check_tutorial(page):
    text = (ROOT / "docs" / "tutorial.md").read_text("utf-8")
    assert all(f"`{file.name}`" in text for file in Path("release").iterdir())
    assert pd.read_csv("release/variances.csv")["component_alignment"].min() > 0.95
    assert "Annual report" in Path("report.md").read_text("utf-8")
    assert nt.load("both/model.npz").release_.n_samples_ == pytest.approx(20_000, rel=0.05)


def check_clustering(page):
    assert accuracy(page.truth, page.model.labels_) > 0.95


def check_completion(page):
    np.testing.assert_allclose(page.exact.predict(0, range(300)), page.truth[0], atol=1e-6)


def check_graphs(page):
    assert captured_variance(page.adjacency, page.result.components) > 0.9


def check_ledger(page):
    assert nt.Ledger.open("people.ledger").spent == pytest.approx(1, abs=0.01)


def check_private_clustering(page):
    assert accuracy(page.segment, page.segments.predict(page.customers)) > 0.95
    assert accuracy(page.truth, page.result.predict(page.points)) > 0.9
    assert accuracy(page.wide_truth, page.labelled.labels) > 0.9


def check_svd(page):
    assert captured_variance(page.X, page.result.components) > 0.95
    assert Path("spectrum.png").stat().st_size > 0


def check_scale(page):
    assert captured_variance(np.load("rows.npy"), page.result.components) > 0.95


def check_tables(page):
    assert abs(np.corrcoef(page.coordinates[:, 0], page.survey["age"])[0, 1]) > 0.9


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if re.search("python|sh text", languages_on(page))],
    ids=lambda path: path.name,
)
def test_a_page_prints_what_it_shows(page):
    names = {}
    outputs = list(follow(page, names))
    for block, printed in outputs:
        assert same_lines(block[2].splitlines(), printed.splitlines()), f"It printed:\n{printed}"
    check = globals().get(f"check_{page.stem.replace('-', '_')}")
    assert outputs or check, "The page's results are neither shown nor checked."
    if check:
        check(SimpleNamespace(**names))


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_commands_and_their_flags_exist(page):
    for line in commands_in(page.read_text("utf-8")):
        words = shlex.split(line, comments=True)[1:]
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        flags = {flag for option in command.params for flag in option.opts + option.secondary_opts}
        assert {word for word in words if word.startswith("--")} <= flags, line


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_source_paths_exist(page):
    """A path is written from the root or from the package, and a folder ends in a slash."""
    paths = re.findall(r"`([\w./-]+\.pyi?|[\w/]+/|(?:scripts|tests)/[\w./-]+)[` ]", page.read_text("utf-8"))
    folders = ROOT, ROOT / "npm_toolkit"
    assert [path for path in paths if not any((folder / path).exists() for folder in folders)] == []
