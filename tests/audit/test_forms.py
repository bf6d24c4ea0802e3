"""Each form reaches code that small arrays in memory do not, and catches a fault that is planted there."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch

from npm_toolkit.audit import forms, neighbours
from npm_toolkit.audit.cases import all_cases
from npm_toolkit.audit.report import audit_case
from npm_toolkit.data.matrix import blocks, inputs, kernels, parquet, passes
from npm_toolkit.data.ratings import user_blocks
from npm_toolkit.privacy import integers, rows
from npm_toolkit.privacy.row_sums import WEIGHT_STEPS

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


def test_float32_rows_multiplied_in_float32(monkeypatch):
    def times(self, right):
        return (self.stored @ right.to(self.stored.dtype)).double()

    monkeypatch.setattr(blocks.DenseBlock, "times", times)
    assert_caught_by(forms.LONG_FLOAT32, ENTRY)


@pytest.mark.parametrize("case", [POWER, CASES["PCA, coarse grid, covariance"]], ids=lambda case: case.name)
def test_a_compiled_rounding_that_differs_by_a_step(case, monkeypatch):
    rounded = integers.rounded

    def upwards(block, grid):
        cells, lengths = rounded(block, grid)
        return cells + 1 if grid.compiled else cells, lengths

    monkeypatch.setattr(integers, "rounded", upwards)
    monkeypatch.setattr(rows, "BLOCK_CELLS", 2**62)
    assert_caught_by(forms.COMPILED, case)


def test_sparse_cells_counted_by_the_row_and_not_by_the_person(monkeypatch):
    cell_sum = blocks.SparseBlock.cell_sum
    monkeypatch.setattr(
        blocks.SparseBlock,
        "cell_sum",
        lambda self, function, weights: cell_sum(self, function, torch.full_like(weights, WEIGHT_STEPS)),
    )
    assert_caught_by(forms.SPARSE_PARTS, CASES["PCA, standardized, by person"])


def test_a_sparse_kernel_that_rounds_to_float32(monkeypatch):
    multiply = kernels.sparse_product
    monkeypatch.setattr(kernels, "sparse_product", lambda *args: multiply(*args).astype("f4").astype("f8"))
    assert_caught_by(forms.SPARSE_PARTS, ENTRY)


def test_column_major_rows_read_as_row_major(monkeypatch):
    def dense(self):
        cells = self.stored.double()
        return cells.as_strided(cells.shape, (self.width, 1)) if cells.T.is_contiguous() else cells

    monkeypatch.setattr(blocks.DenseBlock, "dense", dense)
    monkeypatch.setattr(blocks.DenseBlock, "run", lambda self, rows: self)
    assert_caught_by(forms.COLUMN_MAJOR, CASES["SVD, Row, covariance"])


def test_later_blocks_counted_twice(monkeypatch):
    cut = passes.Part.blocks
    monkeypatch.setattr(passes.Part, "blocks", lambda *args: iter([*cut(*args), *list(cut(*args))[1:]]))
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


def test_dask_rows_given_twice_their_weight(monkeypatch):
    part = inputs._chunk_part

    def heavy(*args):
        found = part(*args)
        return replace(found, counts=np.full(len(found.rows), 0.5))

    monkeypatch.setattr(inputs, "_chunk_part", heavy)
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
