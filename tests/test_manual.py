"""The code in the manual runs as it is written, gives no warning, and finds what it seeks.

Most have secure noise and no seed, as a reader's copy would, so each check leaves a wide margin.
"""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import npm_toolkit as nt
from npm_toolkit.diagnostics.clustering import accuracy
from npm_toolkit.diagnostics.svd import captured_variance

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
HALVES = np.arange(600) // 300
pytestmark = pytest.mark.filterwarnings("error")


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M))


def check_readme(page):
    assert captured_variance(page.people, page.pca.components_) > 0.7
    assert accuracy(np.arange(9000) % 3, page.clusters.predict(page.ages_and_pay)) > 0.95
    assert set(page.model.fold_in((["me", "me"], [1, 5])).recommend("me", 5) % 4) == {1}
    assert page.embedding.method == "power"
    assert captured_variance(page.graph, page.embedding.components) > 0.9


def check_clustering(page):
    assert accuracy(page.truth, page.model.labels_) > 0.95


def check_completion(page):
    assert page.model.predict_interval([0, "stranger"], [10, 20])["unknown_user"].tolist() == [False, True]
    assert np.corrcoef(page.table.T).min() > 0.9
    np.testing.assert_allclose(page.exact.predict(0, range(300)), page.truth[0], atol=1e-6)
    assert not {0, 5, 9} & set(page.mine.recommend("me", 5))
    assert page.newcomer.predict(0, 2) == pytest.approx(28_000, abs=1500)


def check_covariance(page):
    np.testing.assert_allclose(page.fit.coef_, [2, -1, 1], atol=0.15)
    assert page.both.n_samples_ == pytest.approx(40_000, rel=0.05)


def check_graphs(page):
    assert captured_variance(page.adjacency, page.embedding.T) > 0.9
    assert accuracy(HALVES, page.communities) > 0.95


def check_ledger(page):
    assert nt.Ledger.open("people.ledger").spent == pytest.approx(1, abs=0.01)


def check_planning(page):
    assert page.plan.captured_variance > 0.95
    assert page.plan.rows_for(0.95) < 5000


def check_private_clustering(page):
    assert accuracy(page.segment, page.segments.predict(page.customers)) > 0.95
    assert accuracy(page.truth, page.result.predict(page.points)) > 0.9
    assert 4 in page.untangled.subspace_dims
    assert sorted(page.named.profiles[:, 0]) == pytest.approx([30, 45, 60], abs=5)
    assert accuracy(page.wide_truth, page.again.labels_) > 0.9


def check_recommenders(page):
    assert set(page.mine.recommend("me", 5) % 4) == {1}


def check_svd(page):
    assert captured_variance(page.X, page.result.components) > 0.95
    assert Path("spectrum.png").stat().st_size > 0


def check_trust(page):
    assert page.result.alignment[1] > 0.9 > 0.5 > page.result.alignment[2]


def check_scale(page):
    assert captured_variance(np.load("rows.npy"), page.result.components) > 0.95


def check_model_files(page):
    assert (page.header["kind"], page.header["version"]) == ("svd", 4)


def check_tables(page):
    assert abs(np.corrcoef(page.coordinates[:, 0], page.survey["age"])[0, 1]) > 0.9


# The tutorial has a test of its own.
@pytest.mark.parametrize(
    "page", [page for page in PAGES if code_of(page) and page.stem != "tutorial"], ids=lambda path: path.name
)
def test_the_code_on_a_page_finds_what_it_seeks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(compile(code_of(page), str(page), "exec"), names)
    check = globals()[f"check_{page.stem.lower().replace('-', '_')}"]
    check(SimpleNamespace(**names))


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
