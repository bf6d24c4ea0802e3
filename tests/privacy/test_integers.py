"""Rounding, products and totals, against Python's integers."""

import math
import os
import subprocess
import sys
from dataclasses import replace
from functools import reduce
from operator import add

import numpy as np
import pytest
import torch
from scipy import sparse

from npm_toolkit.data.executor import add_up
from npm_toolkit.data.matrix.blocks import DenseBlock, SparseBlock
from npm_toolkit.data.scaling import Scaling
from npm_toolkit.privacy import integers, row_sums
from npm_toolkit.privacy.integers import FINE_STEPS, MOST_COARSE_STEPS, MOST_ROWS, Grid, Total

STEPS = [FINE_STEPS, MOST_COARSE_STEPS, 40]


@pytest.fixture(params=[False, True], ids=["floats", "int8"])
def int8(request, monkeypatch):
    """Multiply bytes in each of the two ways. Without VNNI, torch's int8 product is exact but slow."""
    monkeypatch.setattr(integers, "multiplies_int8", lambda device: request.param)


def python_integers(values):
    return np.array(values.long().tolist(), dtype=object)


def block_of(cells, device="cpu", **parts):
    return DenseBlock(slice(None), torch.as_tensor(cells, device=device), **parts)


def hard_rows(width, dtype=np.float64):
    """Rows of every size, rows at the bound of 1, and rows whose cells are far apart in size."""
    rng = np.random.default_rng(width)
    most = 140 if dtype == np.float64 else 37
    unit = rng.normal(size=(150, width))
    unit[::3] = np.sign(unit[::3])
    unit /= np.linalg.norm(unit, axis=1, keepdims=True)
    sizes = 10 ** rng.uniform(-2.3 * most, most, (150, 1))
    mixed = unit * 10 ** rng.uniform(-most, most, unit.shape)
    axes = np.eye(3, width) * [[1], [-(10.0**most)], [np.finfo(dtype).smallest_subnormal]]
    return np.r_[unit, unit * sizes, mixed, axes, 0 * axes].astype(dtype)


def hard_blocks(width, dtype, device):
    cells = torch.tensor(hard_rows(width, dtype), device=device)
    rng = np.random.default_rng(0)
    counts = torch.tensor(rng.choice([1.0, 1, 2, 3, 1000, 2**31], len(cells)), device=device)
    weights = torch.tensor(10 ** rng.uniform(-3, 3, len(cells)), device=device)
    low, high, centre, factors = torch.tensor(rng.uniform(0.01, 1, (4, width)), device=device)
    high[0] = math.inf
    factors[0] = 1e300
    scaling = Scaling(-low, high, centre, factors)
    missing = cells.masked_fill(torch.tensor(rng.random(cells.shape) < 0.2, device=device), math.nan)
    return [
        block_of(cells, device),
        block_of(cells, device, counts=counts),
        block_of(missing, device, scaling=scaling),
        block_of(missing, device, scaling=replace(scaling, factors=centre), weights=weights, counts=counts),
    ]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("width", [1, 7, 131])
@pytest.mark.parametrize("steps", STEPS)
def test_every_route_gives_a_row_the_same_integers_within_its_limit(steps, width, dtype, device):
    for on_cpu, block in zip(
        hard_blocks(width, dtype, "cpu"), hard_blocks(width, dtype, device), strict=True
    ):
        cells, lengths = integers.rounded(on_cpu, Grid(1.0, steps))
        squares = (python_integers(cells) ** 2).sum(axis=1)
        assert (squares * python_integers(block.row_counts) <= steps**2).all()
        assert squares.max() > 0.8 * steps**2
        column_major = replace(block, stored=block.stored.T.contiguous().T)
        for other, compiled in (block, True), (column_major, False), (column_major, True):
            found, found_lengths = integers.rounded(other, Grid(1.0, steps, compiled))
            assert found.cpu().equal(cells)
            assert found_lengths.cpu().equal(lengths)
            assert integers.lengths(other, compiled).cpu().equal(lengths)
        for row in range(0, block.height, 41):
            alone = replace(block.run(slice(row, row + 1)), counts=block.row_counts[row : row + 1])
            assert integers.rounded(alone, Grid(1.0, steps))[0].cpu().equal(cells[row : row + 1])


@pytest.mark.parametrize("compiled", [False, True])
def test_the_check_keeps_the_bound_when_the_aim_is_wrong(compiled, device, monkeypatch):
    monkeypatch.setattr(integers, "aim", lambda limits, width: 1.01 * integers.root(limits))
    cells, _ = integers.rounded(block_of(hard_rows(7), device), Grid(1.0, 100, compiled))
    assert 90**2 < (python_integers(cells) ** 2).sum(axis=1).max() <= 100**2


@pytest.mark.parametrize("compiled", [False, True])
def test_a_row_that_is_not_finite_keeps_the_bound(compiled):
    cells, _ = integers.rounded(block_of(np.array([[np.nan, 1], [np.inf, 1]])), Grid(1.0, compiled=compiled))
    assert (python_integers(cells) ** 2).sum(axis=1).max() <= FINE_STEPS**2


@pytest.mark.parametrize("steps", STEPS)
def test_rounding_is_unbiased(steps, device):
    """Three columns keep one fraction of a step, which rounding to the nearest would lose in every row."""
    rows = np.random.default_rng(0).uniform(-0.2, 0.2, (40_000, 8)) * steps
    rows[:, :3] = 0.1, -0.3, 2.45
    cells, _ = integers.rounded(block_of(rows, device), Grid(float(steps), steps))
    errors = cells.cpu().numpy() - rows
    # An error's standard deviation is at most half a step.
    assert abs(errors.mean(axis=0)).max() < 4 * 0.5 / math.sqrt(len(rows))
    assert errors[:, 3:].var(axis=0) == pytest.approx(1 / 6, rel=0.05)
    assert abs(np.corrcoef(errors.T) - np.eye(8)).max() < 0.07


def exact_value(total):
    assert total.high is None
    return total.low.tolist()


def test_every_integer_of_a_coarse_grid_is_multiplied_whole(int8, device):
    """The last columns just fit a byte, or just do not."""
    values = np.arange(-2030.0, 2031)
    block = block_of(np.c_[values, values.clip(-128, 127), values.clip(-129, 0), values.clip(0, 128)], device)
    grid = Grid(float(MOST_COARSE_STEPS), MOST_COARSE_STEPS)
    cells = python_integers(integers.rounded(block, grid)[0])
    rows = row_sums.integer_rows(block, grid)
    assert rows.integer_times(torch.eye(4, dtype=torch.int32, device=device)).tolist() == cells.tolist()
    assert exact_value(rows.gram()) == (cells.T @ cells).tolist()


@pytest.mark.parametrize(("steps", "second_steps"), [(FINE_STEPS, 2**16), (MOST_COARSE_STEPS, 2**9)])
def test_the_tallest_block_of_the_largest_terms_is_summed_exactly(steps, second_steps, int8, device):
    """Its rows are of a few kinds. Their terms have one sign, and odd ones are among them."""
    rng = np.random.default_rng(0)
    kinds = np.c_[
        -rng.uniform(127.5, 128, 16), rng.uniform(126.5, 127, 16), steps - rng.uniform(127, 129, 16)
    ]
    second = torch.tensor(second_steps - rng.integers(2, size=(16, 2)), dtype=torch.int32, device=device)
    which = rng.integers(16, size=MOST_ROWS)
    grid = Grid(float(steps), steps)
    cells = python_integers(integers.rounded(block_of(kinds), grid)[0])
    repeated = cells.T * np.bincount(which).astype(object)
    rows = row_sums.integer_rows(block_of(kinds[which], device), grid)
    assert exact_value(rows.gram()) == (repeated @ cells).tolist()
    assert exact_value(rows.column_squares()) == (repeated @ cells).diagonal().tolist()
    assert (
        exact_value(rows.transposed_times(second[which], 1)) == (repeated @ python_integers(second)).tolist()
    )


@pytest.mark.parametrize("steps", STEPS[:2])
@pytest.mark.parametrize("width", [2, 257, 5000])
def test_rows_along_an_operand_are_multiplied_exactly(steps, width, int8, device):
    cells = np.random.default_rng(0).uniform(0.99, 1, (5, width)) * [[1], [-1], [1], [-1], [0.03]]
    block = block_of(cells, device)
    grid = Grid(1.0, steps)
    operand = row_sums.Operand.of(block.stored.T, grid).integers
    expected = python_integers(integers.rounded(block, grid)[0]) @ python_integers(operand)
    assert row_sums.integer_rows(block, grid).integer_times(operand).tolist() == expected.tolist()


def test_the_tallest_sparse_block_opposite_its_centre_is_summed_exactly(device):
    rng = np.random.default_rng(0)
    kinds = np.c_[rng.uniform(2.99, 3, 16), rng.uniform(0, 0.01, 16)]
    which = np.r_[:16, rng.integers(16, size=row_sums.MOST_SPARSE_ROWS - 16)]
    centre = torch.tensor([1.999, 0], dtype=torch.float64, device=device)
    block = SparseBlock(slice(None), sparse.csr_array(kinds[which]), torch.device(device), centre)
    rows = row_sums.integer_rows(block, Grid(1.0))
    cells = python_integers(torch.tensor(rows.block.matrix[:16].toarray()))
    second = torch.tensor(2**16 - rng.integers(2, size=(16, 2)), device=device)
    repeated = cells.T * np.bincount(which).astype(object)
    assert cells.max() > 2.99 * FINE_STEPS
    assert exact_value(rows.gram()) == (repeated @ cells).tolist()
    assert (
        exact_value(rows.transposed_times(second[which], 1)) == (repeated @ python_integers(second)).tolist()
    )


@pytest.mark.parametrize("offset", [0, 0.1, 1e9])
def test_a_sparse_row_less_its_centre_is_close_and_within_its_limit(offset):
    cells = offset + hard_rows(7) * (np.random.default_rng(0).random((456, 7)) < 0.7)
    counts = torch.tensor(np.random.default_rng(0).choice([1.0, 3, 1000], len(cells)))
    centre = torch.full((7,), offset, dtype=torch.float64)
    block = SparseBlock(slice(None), sparse.csr_array(cells), torch.device("cpu"), centre, counts)
    rows = row_sums.integer_rows(block, Grid(1.0))
    stored = python_integers(torch.tensor(rows.block.matrix.toarray()))
    # In units of a step's 2⁻²⁰, a row less its centre is an integer too.
    found = stored[:, :-1] * FINE_STEPS - stored[:, -1:] * python_integers(rows.centre * FINE_STEPS)
    assert ((found**2).sum(axis=1) * python_integers(counts) <= FINE_STEPS**4).all()
    expected = (cells - offset) / np.linalg.norm(cells - offset, axis=1, keepdims=True).clip(1)
    expected /= counts.sqrt().numpy()[:, None]
    np.testing.assert_allclose(found.astype(float) / FINE_STEPS**2, expected, rtol=0, atol=6 / FINE_STEPS)


@pytest.mark.parametrize("seed", range(5))
def test_totals_far_past_64_bits_are_rounded_once_in_any_order(seed, device):
    rng = np.random.default_rng(seed)
    heights = rng.choice([0, 1, MOST_ROWS // 2, MOST_ROWS - 1, MOST_ROWS, MOST_ROWS], 200)
    terms = heights[:, None] * (2**44 - rng.integers(3, size=(200, 30))) * np.r_[1, -1, [1] * 28]
    terms[:, 2:] *= rng.choice([-1, 1], (200, 28))
    totals = [
        Total(torch.tensor(term, device=device), int(height), torch.clone)
        for term, height in zip(terms, heights, strict=True)
    ]
    expected = [float(column) for column in terms.astype(object).sum(axis=0)]
    assert expected[0] > 2**66
    assert add_up(totals).value().tolist() == expected
    assert reduce(add, reversed(totals)).value().tolist() == expected


@pytest.mark.parametrize("height", [0, 1, 17, 24, 33, 300])
def test_bytes_of_any_shape_and_layout_are_multiplied_exactly(height, int8, device):
    """A block's height and its number of wide columns depend on the data, so no shape may fail."""
    rng = np.random.default_rng(height)
    for shape in (1, 1), (1, 40), (40, 1), (8, 24), (31, 33), (136, 56):
        left, right = (rng.choice(np.array([-128, 127, 1], np.int8), (height, side)) for side in shape)
        for order in "CF":
            one = torch.from_numpy(left.copy(order)).to(device)
            found = integers.product(one, torch.tensor(right, device=device), 2**10)
            assert found.tolist() == (left.T.astype(int) @ right).tolist()


def exact_product(left, right):
    return (left.double() @ right.double()).int()


def saturating_product(left, right):
    """Without VNNI, one side is shifted to 0 to 255, and each pair of terms is added in 16 bits."""
    shifted = left.int() + 128
    total = -128 * right.int().sum(dim=0)
    for pair, other in zip(shifted.split(2, dim=1), right.split(2), strict=True):
        total = total + exact_product(pair, other).clamp(-(2**15), 2**15 - 1)
    return total.int()


def product_through_float32(left, right):
    return exact_product(left, right).float().int()


def refused_product(left, right):
    raise RuntimeError("not supported")


@pytest.mark.parametrize(
    "product", [exact_product, saturating_product, refused_product, product_through_float32]
)
def test_only_an_exact_product_passes_the_probe(product, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: True)
    monkeypatch.setattr(torch, "_int_mm", product)
    assert integers.multiplies_int8.__wrapped__(torch.device("cpu")) == (product is exact_product)


def test_products_stay_exact_when_onednn_may_not_use_vnni():
    script = """
import torch
from npm_toolkit.privacy.integers import product
cells = (255 * torch.randint(2, (3000, 64), generator=torch.manual_seed(0)) - 128).to(torch.int8)
assert product(cells, cells, 2**10).equal(cells.long().T @ cells.long())
"""
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}, check=True
    )
