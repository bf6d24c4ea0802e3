"""Each form reaches code that small arrays in memory do not, and catches a fault that is planted there."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from scipy import sparse

from npm_toolkit.audit import forms, neighbours
from npm_toolkit.audit.cases import all_cases
from npm_toolkit.audit.report import audit_case
from npm_toolkit.data.matrix import blocks, inputs, kernels, parquet, passes
from npm_toolkit.data.ratings import user_blocks
from npm_toolkit.privacy import clipping, rows
from npm_toolkit.privacy.rows import ProtectedRows

CASES = {case.name: case for case in all_cases() if case.delta}
POWER, ENTRY = CASES["SVD, Row, power"], CASES["SVD, Entry"]
BIASES = CASES["completion, biases, catalogue"]


def assert_caught_by(form, case):
    """The case's first pair misses the planted fault, and the form finds it."""
    if not form.available:
        pytest.skip(f"{form.package} is not installed")
    first = dict(islice(case.pairs.items(), 1))
    assert audit_case(replace(case, pairs=first, stored={}), 0, seed=0).faults == {}
    faults = audit_case(replace(case, pairs={}, stored={form: case.stored[form]}), 0, seed=0).faults
    assert faults["sensitivity"].startswith(f"With {form.name}:")


@pytest.mark.parametrize(
    "form", [forms.LONG_FLOAT32, forms.LONG_COLUMN_MAJOR, forms.COMPILED], ids=lambda form: form.name
)
def test_a_dense_kernel_that_rounds_to_float32(form, monkeypatch):
    product = kernels.dense_product
    monkeypatch.setattr(kernels, "dense_product", lambda *args: product(*args).astype("f4").astype("f8"))
    assert_caught_by(form, ENTRY)


def test_long_rows_centred_only_after_summing(monkeypatch):
    scaled = blocks.DenseBlock.scaled

    class Uncentred(blocks.SparseBlock):
        def with_short_centre(self, limit):
            return self

        @property
        def norms(self):
            cells = torch.from_numpy(self.matrix.toarray())
            squares = cells.norm(dim=1) ** 2 + self.centre @ self.centre - 2 * cells @ self.centre
            return squares.clamp(min=0).sqrt()

    def implicit(self, scaling):
        if self.stored.shape[1] < forms.LONG:
            return scaled(self, scaling)
        block = blocks.SparseBlock(self.rows, sparse.csr_array(self.dense().numpy()), self.stored.device)
        block = block.scaled(scaling)
        return block if block.centre is None else Uncentred(**vars(block))

    monkeypatch.setattr(blocks.DenseBlock, "scaled", implicit)
    assert_caught_by(forms.LONG_FLOAT32, CASES["PCA, far from the origin"])


def test_sparse_cells_counted_by_the_row_and_not_by_the_person(monkeypatch):
    cell_sum = blocks.SparseBlock.cell_sum
    monkeypatch.setattr(
        blocks.SparseBlock,
        "cell_sum",
        lambda self, function, weights: cell_sum(self, function, torch.ones_like(weights)),
    )
    assert_caught_by(forms.SPARSE_PARTS, CASES["PCA, standardized, by person"])


def test_a_sparse_kernel_that_rounds_to_float32(monkeypatch):
    multiply = kernels.sparse_product
    monkeypatch.setattr(kernels, "sparse_product", lambda *args: multiply(*args).astype("f4").astype("f8"))
    assert_caught_by(forms.SPARSE_PARTS, ENTRY)


def test_ties_between_subspaces_left_to_rounding(monkeypatch):
    monkeypatch.setattr(clipping, "_TIE_BREAK", 0)
    assert_caught_by(forms.UNEVEN, replace(CASES["clustering, Row, tied subspaces"], pairs={}))


def test_directions_told_apart_by_their_last_bits(monkeypatch):
    monkeypatch.setattr("npm_toolkit.privacy.rows.LEAST_ANGLE", 0)
    assert_caught_by(forms.UNEVEN_LENGTHS, CASES["clustering, Row, identical rows"])


def test_rounding_error_scaled_to_length_one(monkeypatch):
    monkeypatch.setattr(clipping, "_MOST_MAGNIFICATION", 1e100)
    assert_caught_by(forms.UNEVEN, CASES["clustering, Row, an earlier PCA"])


def test_a_histogram_with_an_edge_at_the_bound(monkeypatch):
    histogram = ProtectedRows.length_histogram

    def at_the_bound(self, edges, share):
        return histogram(self, edges / edges[(edges - 1).abs().argmin()], share)

    monkeypatch.setattr(ProtectedRows, "length_histogram", at_the_bound)
    case = CASES["SVD, Row, covariance"]
    assert_caught_by(forms.UNEVEN_LENGTHS, replace(case, pairs={"a zero row": case.pairs["a zero row"]}))


def test_column_major_lengths_that_miss_a_column(monkeypatch):
    norms = blocks.dense_norms
    monkeypatch.setattr(blocks, "dense_norms", lambda x: norms(x if x.is_contiguous() else x[:, 1:]))
    assert_caught_by(forms.COLUMN_MAJOR, CASES["SVD, Row, covariance"])


def test_later_blocks_clipped_by_the_lengths_of_the_first(monkeypatch):
    cut = passes.Part.blocks

    def stale(self, *heights):
        found = list(cut(self, *heights))
        return (replace(block, known_norms=found[0].norms[: len(block.norms)]) for block in found)

    monkeypatch.setattr(passes.Part, "blocks", stale)
    assert_caught_by(forms.BLOCKS, POWER)


@pytest.mark.parametrize("form", [forms.BLOCKS, forms.SPARSE_PARTS], ids=lambda form: form.name)
def test_later_parts_read_twice(form, monkeypatch):
    cut = inputs._parts
    monkeypatch.setattr(inputs, "_parts", lambda *args, **kw: cut(*args, **kw) + cut(*args, **kw)[1:])
    assert_caught_by(form, POWER)


def test_parquet_stretches_read_twice(monkeypatch):
    cut = parquet.stretches

    def twice(*args):
        found = cut(*args)
        n_rows = sum(stretch.n_rows for stretch in found)
        return found + [replace(stretch, first_row=stretch.first_row + n_rows) for stretch in found[1:]]

    monkeypatch.setattr(parquet, "stretches", twice)
    assert_caught_by(forms.PARQUET, POWER)


def test_dask_chunks_left_unclipped(monkeypatch):
    part = inputs._chunk_part
    monkeypatch.setattr(
        inputs, "_chunk_part", lambda *args: replace(part(*args), _norms=torch.ones(len(args[2])).double())
    )
    assert_caught_by(forms.DASK_ARRAY, POWER)


def test_later_blocks_of_users_read_twice(monkeypatch):
    split = user_blocks._split

    def repeated(*args):
        users = split(*args)
        return replace(users, parts=[*users.parts, *users.parts[1:]])

    monkeypatch.setattr(user_blocks, "_split", repeated)
    assert_caught_by(forms.USER_BLOCKS, BIASES)


def test_a_user_left_in_several_partitions(monkeypatch):
    frames = pytest.importorskip("dask.dataframe")
    monkeypatch.setattr(frames.DataFrame, "shuffle", lambda self, *args, **options: self)
    assert_caught_by(forms.DASK_FRAME, BIASES)


def test_a_person_left_in_several_partitions(monkeypatch):
    frames = pytest.importorskip("dask.dataframe")
    monkeypatch.setattr(frames.DataFrame, "shuffle", lambda self, *args, **options: self)
    assert_caught_by(forms.DASK_FRAME, CASES["PCA of a table, by person"])


def test_weights_matched_to_dask_rows_by_position(monkeypatch):
    read = rows.read_groups

    def by_position(X, groups):
        return read(X.compute() if hasattr(X, "compute") else X, groups)

    def weighed(data, schema, device, person):
        found = dask_rows(data, schema, device, None)
        counts = inputs.row_counts(by_position(data, person).people)
        parts = found.executor.map(lambda part: part)
        weigh = dask.delayed(lambda part: replace(part, counts=counts[part.first_row :]))
        return replace(found, executor=replace(parts, parts=list(map(weigh, parts.parts))))

    dask = pytest.importorskip("dask")
    dask_rows = inputs._dask_rows
    monkeypatch.setattr(inputs, "_dask_rows", weighed)
    case = CASES["PCA of a table, by person"]
    steady = replace(case, pairs={}, stored={forms.DASK_FRAME: case.stored[forms.DASK_FRAME]})
    assert audit_case(steady, 0, seed=0).faults == {}
    assert_caught_by(forms.MOVING_DASK_FRAME, case)


def test_a_pair_that_float32_would_round_is_refused():
    pair = neighbours.with_change(np.full((2, 2), 0.1), 0, 0, symmetric=False)
    with pytest.raises(ValueError, match="not exact in float32"), forms.LONG_FLOAT32.store(pair):
        pass
