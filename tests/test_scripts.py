"""The scripts that draw figures and run the benchmark on R's tables, at tiny sizes."""

from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from dp_accounting.gaussian_mechanism import get_sigma_gaussian

ROOT = Path(__file__).parent.parent


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return import_module


@pytest.fixture
def table(script):
    rng = np.random.default_rng(0)
    cells = 10 + rng.normal(size=(1500, 1)) + 0.5 * rng.normal(size=(1500, 4))
    return script("benchmarks.r_tables").Table("made up", pd.DataFrame(cells, columns=list("abcd")))


def test_the_power_method_keeps_within_both_bounds_and_reaches_the_noise(script):
    for axes in script("reproduce").convergence(n=20).axes:
        measured, stepwise, lemma = (np.array(line.get_ydata()) for line in axes.lines)
        assert (measured <= stepwise).all()
        assert (stepwise <= lemma).all()
        assert lemma[-1] / 20 < measured[-1] < 0.02


def test_the_textbook_error_grows_as_the_root_of_the_coherence(script):
    textbook, default, law = script("reproduce").coherence([128], [1, 16], runs=1).axes[0].lines
    np.testing.assert_allclose(textbook.get_ydata(), law.get_ydata(), rtol=0.35)
    assert default.get_ydata()[1] < textbook.get_ydata()[1] / 2


@pytest.mark.filterwarnings("ignore::npm_toolkit.notices.ConvergenceWarning")
def test_altmin_recovers_only_from_enough_entries(script):
    recovered, freedom = script("reproduce").altmin(20, [1], [0.08, 0.7], runs=1).axes[0].lines
    assert list(recovered.get_ydata()) == [0, 1]
    assert freedom.get_xdata()[0] == 39 / 400


def test_the_clustering_figures_show_little_violation_without_noise(script, monkeypatch):
    reproduce = script("reproduce")
    grid = {"PENALTIES": [0.1], "DIMENSIONS": [50, 60], "COUNTS": [2], "NOISES": {"a": 0.0, "b": 0.0}}
    for name, values in grid.items():
        monkeypatch.setattr(reproduce, name, values)
    cells = [float(text.get_text()) for axes in reproduce.FIGURES["figure-6"]().axes for text in axes.texts]
    assert len(cells) == 4
    assert max(cells) < 0.05


def test_figures_are_chosen_by_name(script, tmp_path, monkeypatch, capsys):
    reproduce = script("reproduce")
    monkeypatch.setitem(reproduce.FIGURES, "convergence", partial(reproduce.convergence, 10, 2))
    reproduce.main([str(tmp_path), "convergence"])
    assert [path.name for path in tmp_path.iterdir()] == ["convergence.png"]
    for words, message in ([str(tmp_path), "lemma"], "no figure 'lemma'"), (["altmin"], "name a folder"):
        with pytest.raises(SystemExit):
            reproduce.main(words)
        assert message in capsys.readouterr().err


def test_the_manual_has_each_picture_and_they_are_small(script, tmp_path):
    figures = script("figures")
    figures.main(["trace", "--out", str(tmp_path)])
    assert (tmp_path / "trace.png").read_bytes().startswith(b"\x89PNG")
    sizes = {path.stem: path.stat().st_size for path in ROOT.glob("docs/images/*.png")}
    assert set(sizes) == set(figures.PICTURES)
    assert max(sizes.values()) < 100_000


def test_the_plain_mechanism_has_the_least_gaussian_noise_and_is_exact_in_the_limit(script, table):
    plain = script("benchmarks.plain")
    assert plain.noise_scale(1) == pytest.approx(get_sigma_gaussian(1, plain.DELTA), rel=1e-4)
    means, covariance = table.plain(1e5, np.random.default_rng(0)).moments()
    np.testing.assert_allclose(means, table.frame.mean(), atol=0.001)
    np.testing.assert_allclose(covariance, table.frame.cov(), atol=0.01)


def test_plain_completion_regresses_on_the_cells_that_are_there(script):
    holes = np.array([[3, np.nan], [np.nan, np.nan], [0, 0]])
    filled = script("benchmarks.plain").conditional_means(holes, np.array([1, 2]), np.array([[2, 1], [1, 2]]))
    assert filled.tolist() == [[3, 3], [1, 2], [0, 0]]


def test_no_tuned_table_or_copy_of_one_is_a_candidate(script):
    entries = [
        ("psych", "bfi", 2800, 28),
        ("copier", "BFI", 2000, 28),
        ("copier", "renamed", 2800, 28),
        ("other", "short", 200, 9),
        ("other", "narrow", 3000, 2),
        ("other", "fresh", 4000, 9),
    ]
    catalogue = pd.DataFrame(entries, columns=["Package", "Item", "Rows", "n_numeric"])
    assert script("benchmarks.r_tables").candidates(catalogue).index.tolist() == ["other/fresh"]


def test_the_benchmark_scores_both_mechanisms_near_the_exact_answer_at_a_large_epsilon(script, table):
    benchmark = script("benchmarks.rdatasets")
    scores = benchmark.measure([table], [1000], runs=1).droplevel(["epsilon", "table"])
    assert scores.loc[benchmark.CAPTURED].min() > 0.99
    assert scores.loc[[benchmark.MEAN, benchmark.CORRELATION]].max(axis=None) < 0.03
    # Three other columns leave a deviation of 0.57, of the column's 1.12.
    np.testing.assert_allclose(scores.loc[benchmark.COMPLETION], 0.53, atol=0.08)
    pairs = pd.DataFrame({"ours": [0.9, 0.5, 0.8], "plain": [0.7, 0.6, 0.7]})
    assert benchmark.summary(benchmark.CAPTURED, pairs) == "0.800 / 0.700 (1)"
    assert benchmark.summary(benchmark.MEAN, pairs) == "0.800 / 0.700 (2)"
