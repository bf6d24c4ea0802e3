import pickle
import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import npm_toolkit as nt
from npm_toolkit.reporting.exhibits import number

BUDGET = {"epsilon": 2, "delta": 1e-6}
NAMES = ["<script>alert(1)</script>", '"><img src=x>', "$x^2$ & {{ 7 }}", "plain"]
STORED = Path(__file__).parents[1] / "storage"
PRIVATE = ("pca", "table_pca", "svd", "labels", "communities", "landmarks", "subspaces", "private_")


class Page(HTMLParser):
    def __init__(self, result, folder):
        super().__init__()
        self.tags = set()
        self.texts = []
        nt.report(result, folder / "report.html")
        self.source = (folder / "report.html").read_text(encoding="utf-8")
        self.feed(self.source)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        assert not {"src", "href"} & dict(attrs).keys()

    def handle_data(self, data):
        self.texts.append(data.strip())


@pytest.fixture(scope="module")
def release():
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(5000, 4)) + random.normal(size=(5000, 1)), columns=NAMES)
    table["<b>"] = random.choice(["<i>", "b"], 5000)
    table["never"] = 0.0
    return nt.PrivateCovariance(categories={"<b>": ["<i>", "b"]}, random_state=0, **BUDGET).fit(table)


@pytest.mark.parametrize(
    "answer",
    [
        lambda release: release,
        lambda release: release.pca(2, standardize=True, rotation="varimax"),
        lambda release: release.regression("plain"),
        lambda release: release.regression("<b>"),
    ],
)
def test_names_stay_text(answer, release, tmp_path):
    page = Page(answer(release), tmp_path)
    assert set(NAMES) <= set(page.texts)
    assert not page.tags & {"script", "img", "b", "i"}


def test_page_names_a_constant_column(release, tmp_path):
    for result in release, release.pca(2), release.regression("plain"):
        assert "unreliable: never." in Page(result, tmp_path).source


def test_page_shows_the_whole_scree_and_the_released_numbers(release, tmp_path):
    pca = release.pca(2, standardize=True)
    page = Page(pca, tmp_path)
    low, high = (side.loc["plain", "PC1"] for side in pca.loading_intervals())
    assert f"({low:.3f} to {high:.3f})" in page.texts
    assert f"{100 * release.correlation().iloc[0, 1]:.0f}" in page.texts
    assert page.source.count('r="3.5"') == len(release.column_names_)
    pca.save(tmp_path / "pca.npz")
    assert Page(nt.load(tmp_path / "pca.npz"), tmp_path).source == page.source


def test_page_says_what_each_interval_and_coefficient_is(release, tmp_path):
    page = Page(release.regression("<b>"), tmp_path)
    assert "(−∞ to ∞)" in page.texts
    for words in "share of each class", "include sampling error", "not measured: never.":
        assert words in page.source
    assert not re.search(r"\b(nan|inf|odds|probability)\b", page.source)
    level = release.describe(by="<b>").loc[("b", "plain"), ["mean", "low", "high"]]
    assert "{} ({} to {})".format(*map(number, level)) in Page(release, tmp_path).texts


def test_only_a_seeded_result_says_not_private_and_says_it_first(tmp_path):
    result = nt.private_svd(np.eye(3), 1, unit=nt.Row(1), seed=0, **BUDGET)
    body = Page(result, tmp_path).source.split("<body>")[1]
    assert body.index("NOT PRIVATE") < body.index("<h1>")
    unseeded = replace(result, receipt=replace(result.receipt, seeded=False))
    page = Page(unseeded, tmp_path)
    assert "NOT PRIVATE" not in page.source
    assert str(unseeded.receipt) in page.texts


@pytest.mark.parametrize(
    "path",
    [
        path
        for pattern in ("pickles-*/*.pickle", "version-2/*.npz")
        for path in sorted(STORED.glob(pattern))
        if path.name.startswith(PRIVATE)
    ],
    ids=lambda path: f"{path.parent.name}/{path.name}",
)
def test_results_of_earlier_versions(path, tmp_path):
    result = nt.load(path) if path.suffix == ".npz" else pickle.loads(path.read_bytes())
    page = Page(result, tmp_path)
    assert "table" in page.tags
    assert not re.search(r"\b(nan|inf|None)\b", page.source)


def test_what_is_not_a_private_result_is_refused(tmp_path):
    plain = pickle.loads((STORED / "pickles-2/model.pickle").read_bytes())
    for result in (plain, nt.PrivatePCA(2, **BUDGET), np.eye(2), "model.npz"):
        with pytest.raises(ValueError, match="has no receipt"):
            nt.report(result, tmp_path / "report.html")
    assert not list(tmp_path.iterdir())


def test_wide_table_gets_a_bounded_page(tmp_path):
    rows = np.random.default_rng(0).normal(size=(500, 310))
    release = nt.PrivateCovariance(max_norm=20, standardize=False, random_state=0, **BUDGET).fit(rows)
    source = Page(release, tmp_path).source
    assert "Of 310 columns, the 40 with the strongest correlations" in source
    assert len(source) < 400_000


def test_long_names_that_differ_in_the_middle_stay_distinct_in_every_chart(tmp_path):
    names = [
        f"How satisfied were you with the {topic} during your last visit?" for topic in ("food", "staff")
    ]
    table = pd.DataFrame(np.random.default_rng(0).random((5000, 2)), columns=names)
    source = Page(nt.PrivatePCA(2, bounds=(0, 1), random_state=0, **BUDGET).fit(table), tmp_path).source
    labels = re.findall(r">([^<>]*…[^<>]*)<", source)
    assert len(labels) >= 8
    assert all("food" in label or "staff" in label for label in labels)


def test_every_cluster_has_its_size_and_centre_with_intervals(tmp_path):
    truth = np.arange(8000) % 7
    table = pd.DataFrame(np.random.default_rng(0).normal(10 * truth[:, None], [1, 1]), columns=NAMES[:2])
    result = nt.private_cluster(table, 7, bounds=(0, None), seed=0, **BUDGET)
    page = Page(result, tmp_path)
    for centre, noise in zip(result.centres.flat, result.centre_noise.flat, strict=True):
        low, high = max(centre - 1.959964 * noise, 0.0), centre + 1.959964 * noise
        assert f"({number(low)} to {number(high)})" in page.texts
    margin = 1.959964 * result.size_noise
    assert {f"{size - margin:,.0f} to {size + margin:,.0f}" for size in result.sizes} <= set(page.texts)
    assert "mostly noise" not in page.source
    assert not page.tags & {"script", "img"}
