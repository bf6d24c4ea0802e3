import pickle
import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
from scipy import sparse
from sklearn.compose import ColumnTransformer
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline

import npm_toolkit as nt
from npm_toolkit.data.matrix.inputs import as_matrix, open_rows
from npm_toolkit.notices import GuessedColumnWarning, UnmatchedLevelWarning

BUDGET = {"epsilon": 1, "delta": 1e-6}
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"a": RNG.random(600), "b": RNG.random(600), "s": RNG.random(600) < 0.6})
BOUNDS = {"b": (0, 1), "a": (0, 1)}


@pytest.fixture(params=["pandas", "polars", "lazy", "arrow", "dask", "parquet"])
def source(request, tmp_path):
    def parquet(frame):
        frame.to_parquet(tmp_path / "t.parquet.gzip")
        return tmp_path / "t.parquet.gzip"

    return {
        "pandas": lambda frame: frame,
        "polars": pl.from_pandas,
        "lazy": lambda frame: pl.from_pandas(frame).lazy(),
        "arrow": pa.table,
        "dask": lambda frame: dd.from_pandas(frame, npartitions=2),
        "parquet": parquet,
    }[request.param]


def pca(**options):
    return nt.PrivatePCA(1, **{"bounds": BOUNDS, "random_state": 0} | BUDGET | options)


def test_every_frame_goes_by_name_and_cell(source):
    table = TABLE.assign(s=[*TABLE.s[:-1], None])
    expected = pca(categories={"s": [True, False]}).fit(table)
    found = pca(categories={"s": [True, False]}).fit(source(table))
    np.testing.assert_allclose(found.mean_, expected.mean_, atol=1e-4)
    np.testing.assert_allclose(expected.transform(source(table[["s", "b", "a"]])), expected.transform(table))


@pytest.mark.parametrize(("cells", "levels"), [(["a", "north"], ["a", "nroth"]), ([1, 0.1 + 0.2], [1, 0.3])])
def test_the_curator_alone_is_told_of_a_level_that_matches_nothing(source, cells, levels):
    table = source(TABLE[:60].assign(s=cells * 30))
    with pytest.warns(UnmatchedLevelWarning, match=f"column 's' matches '{levels[1]}'"):
        fitted = pca(categories={"s": levels}).fit(table)
    assert b"matches" not in pickle.dumps(fitted)
    with warnings.catch_warnings(action="error", category=UnmatchedLevelWarning):
        pca(categories={"s": [*cells, "unheld"]}).fit(table)


def test_an_id_is_not_data(source):
    with pytest.warns(GuessedColumnWarning, match="patient_id"):
        result = nt.private_svd(source(TABLE.assign(patient_id=range(600))), 1, unit=nt.Row(2), **BUDGET)
    assert result.components.shape == (1, 3)


def test_people_who_repeat_stop_a_run_that_protects_rows(source):
    visits = source(TABLE.assign(patient_id=np.arange(600) // 6))
    ledger = nt.Ledger(1, 1e-6)
    with pytest.raises(ValueError, match="groups='patient_id'"):
        pca(ledger=ledger, random_state=None).fit(visits)
    assert ledger.spent == 0
    assert pca().fit(visits, groups="patient_id").receipt_.grouped
    assert not pca().fit(visits, groups=False).receipt_.grouped


@pytest.mark.parametrize("name", ["record_id", "study_id", "USUBJID", "workerId", "SITEID", "ID_hash"])
def test_any_id_that_repeats_stops_a_run_that_protects_rows(name):
    with pytest.raises(ValueError, match=f"groups='{name}'.*groups=False"):
        pca().fit(TABLE.assign(**{name: np.arange(600) // 6}))
    assert not pca().fit(TABLE.assign(**{name: np.arange(600)})).receipt_.grouped


def test_a_column_of_records_that_is_named_as_an_id_is_refused_by_name(tmp_path):
    table = TABLE.assign(_id=[{"key": row} for row in range(600)])
    table.to_parquet(tmp_path / "t.parquet")
    for data in table, tmp_path / "t.parquet":
        with pytest.raises(ValueError, match=r"column '_id'.*a record"):
            pca().fit(data)


def test_ordinary_words_names_and_row_numbers_are_no_ids():
    names = ["lipid", "valid", "uric_acid", "amountPaid", "COVID", "thyroid", "Unnamed: 0", "index", "name"]
    assert not pca().fit(TABLE.assign(**dict.fromkeys(names, 1))).receipt_.grouped


def test_the_advice_names_the_likeliest_column():
    with pytest.raises(ValueError, match="groups='USUBJID'"):
        pca().fit(TABLE.assign(STUDYID=1, SITEID=2, USUBJID=np.arange(600) // 6))


def test_people_in_the_index_or_in_y_are_noticed():
    visits = TABLE.assign(patient_id=np.arange(600) // 6)
    with pytest.raises(ValueError, match="groups="):
        pca().fit(visits.set_index("patient_id"))
    assert pca().fit(visits.set_index("patient_id"), groups="patient_id").receipt_.grouped
    for y in "patient_id", visits.patient_id:
        with pytest.raises(TypeError, match="groups="):
            pca().fit(TABLE, y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"categories": {"s": ["Y", "N"]}}, "column 's' is none of its levels"),
        ({"missing": "mean"}, "column 'b' is missing"),
    ],
)
def test_an_unusable_column_stops_before_the_charge(options, message):
    table = TABLE.assign(b=np.nan) if "missing" in options else TABLE
    ledger = nt.Ledger(1, 1e-6)
    with pytest.raises(ValueError, match=message):
        pca(ledger=ledger, random_state=None, **options).fit(table)
    assert ledger.spent == 0
    assert pca(allow_unusable=True, **options).fit(table).n_components_ == 1
    assert pca(**options).fit(table[:0]).n_components_ == 1


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_ratings_in_any_frame_need_an_item_in_the_catalogue(frame):
    events = frame({"item": ["a"] * 200, "user_id": list(range(200))})
    ledger = nt.Ledger(1, 1e-6)
    with pytest.raises(ValueError, match="catalogue"):
        nt.private_recommender(events, items=["x"], ledger=ledger, **BUDGET)
    assert ledger.spent == 0
    assert (
        nt.private_recommender(events, items=["x"], allow_unusable=True, **BUDGET).receipt.protected_column
        == "user_id"
    )


def test_output_names_in_a_column_transformer():
    both = ColumnTransformer([("p", pca(), ["a", "b"])]).set_output(transform="pandas")
    assert list(both.fit_transform(TABLE)) == ["p__privatepca0"]


def test_masked_cells_are_missing_and_sparse_frames_stay_sparse():
    masked = np.ma.masked_greater(TABLE[["a", "b"]].to_numpy(), 0.9)
    fits = [pca(bounds=(0, 1), missing="mean").fit(X) for X in (masked, masked.filled(np.nan))]
    np.testing.assert_allclose(fits[0].mean_, fits[1].mean_)
    frame = pd.DataFrame(np.eye(4), columns=list("abcd")).astype(pd.SparseDtype(float, 0))
    assert sparse.issparse(as_matrix(frame))
    assert open_rows(frame).survey().cells == 4


@pytest.mark.parametrize("unit", [nt.Edge(), nt.Entry(1, symmetric=True)])
def test_an_adjacency_frame_is_aligned_by_label(unit):
    nodes = ["id", "b", "c", "d"]
    graph = pd.DataFrame(np.diag([1.0, 1, 0], 1) + np.diag([1.0, 1, 0], -1), nodes, nodes)
    found = [
        nt.private_svd(A, 1, unit=unit, seed=0, **BUDGET) for A in (graph.to_numpy(), graph[sorted(nodes)])
    ]
    np.testing.assert_allclose(found[0].components, found[1].components)


@pytest.mark.parametrize(
    ("mark", "name"),
    [("_delta_log/0.json", "Delta"), (".hoodie/x", "Hudi"), ("metadata/v1.metadata.json", "Iceberg")],
)
def test_folders_with_superseded_files_are_refused(tmp_path, mark, name):
    (tmp_path / "data").mkdir()
    TABLE.to_parquet(tmp_path / "data/part.parquet")
    (tmp_path / "data/desktop.ini").write_text("[.ShellClassInfo]")
    assert open_rows(tmp_path / "data").n_rows == 600
    (tmp_path / mark).parent.mkdir()
    (tmp_path / mark).write_text("{}")
    for folder in tmp_path, tmp_path / "data":
        with pytest.raises(ValueError, match=name):
            open_rows(folder)


@pytest.mark.parametrize("routed", [False, True])
def test_groups_reach_the_estimator_inside_a_search(routed):
    people = np.arange(600) // 6
    with sklearn.config_context(enable_metadata_routing=routed):
        estimator = pca().set_fit_request(groups=True) if routed else pca()
        search = GridSearchCV(make_pipeline(estimator, Ridge()), {"ridge__alpha": [1]}, cv=GroupKFold(2))
        prefixed = {} if routed else {"privatepca__groups": people}
        search.fit(TABLE, TABLE.a, groups=people, **prefixed)
    assert search.best_estimator_[0].receipt_.grouped


@pytest.mark.parametrize("n_present", [0, 1])
def test_the_stop_for_an_unusable_column_does_not_hang_on_one_person(n_present):
    present = np.arange(500) < n_present
    table = pd.DataFrame({"a": 0.5, "b": np.where(present, 1, np.nan), "s": np.where(present, "Y", "?")})
    with pytest.raises(ValueError, match="'b' is missing"):
        pca(missing="mean").fit(table)
    with pytest.raises(ValueError, match="'s' is none of its levels"):
        pca(categories={"s": ["Y", "N"]}).fit(table.fillna(0))
