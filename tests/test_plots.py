import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

import npm_toolkit as nt
from npm_toolkit import plots
from npm_toolkit.diagnostics.completion import altmin_steps
from npm_toolkit.linalg.trace import Angles, Record

TRACE = (Record("a", 3.0, 0.5, 0.9), Record("a", 2.0, 0.4, 0.1), Record("b", 1.5, 0.0, 0.01))


def drawn(axes):
    return [line.get_xydata().tolist() for line in axes.lines]


def test_a_trace_has_a_line_for_each_stage_in_each_panel():
    coherence, noise, change = plots.trace(TRACE).axes
    assert drawn(coherence) == [[[1, 3], [2, 2]], [[3, 1.5]]]
    assert drawn(noise) == [[[1, 0.5], [2, 0.4]], [[3, 0]]]
    assert drawn(change) == [[[1, 0.9], [2, 0.1]], [[3, 0.01]]]


def test_several_traces_are_named_with_their_stages():
    legend = plots.trace({"ε = 1": TRACE, "ε = 4": TRACE[:1]}).axes[0].get_legend()
    assert [text.get_text() for text in legend.texts] == ["ε = 1, a", "ε = 1, b", "ε = 4, a"]


def test_an_empty_trace_draws_nothing():
    assert all(not axes.lines for axes in plots.trace(()).axes)


def panels(figure):
    """Return each panel's values in the order of the iterations, by its label."""
    points = {
        axes.get_ylabel(): sorted(point for line in drawn(axes) for point in line) for axes in figure.axes
    }
    return {label: [value for _, value in each] for label, each in points.items()}


PRIVACY = {"epsilon": 8, "delta": 1e-6, "seed": 0}
POINTS, _ = nt.datasets.union_of_subspaces(200, 8, 2, 2, seed=0)
GRAPH = np.kron(np.eye(2), 1 - np.eye(30))
RATINGS = nt.datasets.ratings(300, 20, 2500, seed=0)


def svd(X, unit, method, **options):
    return lambda: nt.private_svd(X, 2, unit=unit, method=method, **PRIVACY | options).trace


TRACES = {
    "noisy_power_method": lambda: nt.noisy_power_method(GRAPH, 2, seed=0).trace,
    "Row, power": svd(POINTS, nt.Row(1), "power"),
    "Row, covariance": svd(POINTS, nt.Row(1), "covariance"),
    "Row, exponential": svd(POINTS, nt.Row(1), "exponential", delta=0),
    "Entry": svd(GRAPH, nt.Entry(1), "power"),
    "Spectral": svd(GRAPH, nt.Spectral(1), "power"),
    "Edge, power": svd(GRAPH, nt.Edge(), "power"),
    "Edge, randomized response": svd(GRAPH, nt.Edge(), "randomized-response"),
    "PrivatePCA": lambda: nt.PrivatePCA(2, epsilon=8, delta=1e-6, method="power").fit(POINTS).trace_,
    "complete": lambda: nt.complete(RATINGS, 2).trace,
    "private_complete": lambda: (
        nt.private_complete(RATINGS, rank=2, rating_range=(1, 5), items=range(20), **PRIVACY).trace
    ),
    "recommender": lambda: nt.recommender(RATINGS[:2], rank=2).trace,
    "private_recommender": lambda: nt.private_recommender(RATINGS[:2], items=range(20), **PRIVACY).trace,
    "SubspaceClustering": lambda: nt.SubspaceClustering(2, random_state=0).fit(POINTS).trace_,
    "clusters of people": lambda: nt.private_cluster(POINTS, 2, unit=nt.Row(1), **PRIVACY).trace,
    "clusters under Entry": lambda: nt.private_cluster(POINTS, 2, unit=nt.Entry(0.01), **PRIVACY).trace,
    "communities": lambda: nt.private_cluster(GRAPH, 2, unit=nt.Edge(), **PRIVACY).trace,
}


@pytest.mark.parametrize("kind", TRACES)
def test_every_kind_of_trace_is_drawn_whole(kind):
    trace = TRACES[kind]()
    assert trace
    assert panels(plots.trace(trace)) == {
        "Coherence": [record.coherence for record in trace],
        "Noise scale": [record.noise_scale for record in trace],
        "Change (sin θ)": [record.change for record in trace],
    }


def test_the_sweeps_of_altmin_are_drawn_with_their_errors():
    truth = np.outer(np.arange(1.0, 13), np.arange(1.0, 9))
    steps = altmin_steps(np.where(np.eye(12, 8), np.nan, truth), truth, 1, seed=0)
    assert panels(plots.trace(steps)) == {
        "To the reference (sin θ)": [step.angles.sin for step in steps],
        "Coherence": [step.coherence for step in steps],
        "Sampling error ‖G‖": [step.sampling_error for step in steps],
        "Relative error": [step.relative_error for step in steps],
    }
    mixed = plots.trace({"sampled": steps, "private": TRACE, "empty": ()})
    assert [len(axes.lines) for axes in mixed.axes] == [3] * 6


def test_angles_stand_beside_the_coherence_and_leave_a_gap_where_a_step_has_none():
    angle, coherence, *_ = plots.trace([Record("a", 1.0, 0.5, 0.9, Angles(0.8, 0.6, 0.75)), TRACE[1]]).axes
    assert angle.get_subplotspec().rowspan == coherence.get_subplotspec().rowspan
    np.testing.assert_array_equal(drawn(angle), [[[1, 0.6], [2, np.nan]]])
    assert 0.6 < angle.get_ylim()[1] < 0.7


def test_a_spectrum_shades_up_to_its_noise_floor():
    (axes,) = plots.spectrum(torch.tensor([5.0, 3.0]), noise_floor=2.0, noise=[0.1, 0.2]).axes
    assert drawn(axes)[0] == [[1, 5], [2, 3]]
    band = axes.patches[0]
    assert band.get_patch_transform().transform(band.get_path().vertices)[:, 1].max() == 2


def test_accuracy_is_drawn_in_order_of_epsilon():
    assert drawn(plots.accuracy([4, 1], [0.9, 0.5]).axes[0]) == [[[1, 0.5], [4, 0.9]]]


def test_a_large_affinity_is_sorted_into_blocks_without_being_made_dense():
    n = 300_000
    points = np.arange(n)
    weights = scipy.sparse.csr_array((np.ones(n), (points, (points + 3000) % n)))
    image = plots.affinity(weights, points % 3).axes[0].images[0].get_array()
    blocks = image.reshape(3, len(image) // 3, 3, -1).sum(axis=(1, 3))
    np.testing.assert_array_equal(blocks, np.eye(3) * n / 3)


def test_affinity_refuses_labels_of_another_length():
    with pytest.raises(ValueError, match="3 labels"):
        plots.affinity(np.eye(4), [0, 1, 1])


def test_save_follows_the_suffix_and_keeps_the_old_file_on_failure(tmp_path):
    plots.save(plots.spectrum([1.0]), tmp_path / "a.PNG")
    assert (tmp_path / "a.PNG").read_bytes().startswith(b"\x89PNG")
    (tmp_path / "a.odd").write_text("old")
    with pytest.raises(ValueError, match="odd"):
        plots.save(plots.spectrum([1.0]), tmp_path / "a.odd")
    assert (tmp_path / "a.odd").read_text() == "old"


def test_a_callers_text_stays_text(tmp_path):
    for figure in (plots.accuracy([1, 2], [0.5, 0.6], label="$x^$"), plots.trace({"_$x^$": TRACE})):
        plots.save(figure, tmp_path / "figure.png")
    assert "x^" in figure.axes[0].get_legend().get_texts()[0].get_text()


def loading_labels(names, path):
    figure = plots.loadings(pd.DataFrame({"PC1": 0.5}, names))
    plots.save(figure, path / "loadings.png")
    return [label.get_text() for label in figure.axes[0].get_yticklabels()]


def test_long_names_that_differ_in_the_middle_get_distinct_labels(tmp_path):
    question = "How satisfied were you with the {} during your last visit to one of our clinics?"
    topics = ["food", "staff", "x" * 40 + "1" + "x" * 40, "x" * 40 + "2" + "x" * 40]
    labels = loading_labels([*map(question.format, topics), "age"], tmp_path)
    assert len(set(labels)) == 5
    assert ("food" in labels[0], "staff" in labels[1], labels[4]) == (True, True, "age")
    assert max(map(len, labels)) < 50


@pytest.mark.filterwarnings("error")
def test_letters_that_the_default_font_lacks_come_from_another(tmp_path):
    # Matplotlib ships STIX, which has this letter.
    assert loading_labels(["age", "\u24b6"], tmp_path) == ["age", "\u24b6"]


def test_names_that_no_font_draws_are_numbered_with_one_note(tmp_path, monkeypatch):
    monkeypatch.setattr(plots.fontManager, "get_font_names", lambda: ["DejaVu Serif"])
    with pytest.warns(UserWarning, match="No installed font") as notes:
        assert loading_labels(["年齢", "age", "収入"], tmp_path) == ["column 1", "age", "column 3"]
    assert len(notes) == 1
