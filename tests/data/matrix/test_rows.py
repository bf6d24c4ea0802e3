import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

from npm_toolkit.data.devices import require_memory, resolve_device
from npm_toolkit.data.executor import map_on_threads
from npm_toolkit.data.matrix import inputs, parquet, passes
from npm_toolkit.data.matrix.inputs import as_rows
from npm_toolkit.data.scaling import Scaling

rng = np.random.default_rng(0)
MATRIX = (rng.integers(-5, 6, (90, 7)) * (rng.random((90, 7)) < 0.5)).astype(float)
FRAME = pd.DataFrame(MATRIX, columns=list("abcdefg"), index=np.arange(90) ** 2)


def centred(rows, centre, limit):
    return rows.scaled(Scaling.about(centre)).mapped(lambda block: block.with_short_centre(limit))


def read_only(folder):
    array = MATRIX.copy()
    array.flags.writeable = False
    return array


def npy_file(folder):
    np.save(folder / "m.npy", MATRIX.astype(np.float32))
    return folder / "m.npy"


def parquet_folder(folder):
    mixed = FRAME.astype({"a": "int8", "b": "float32"})
    mixed[:50].to_parquet(folder / "0.parquet", row_group_size=20)
    mixed[50:].to_parquet(folder / "1.parquet")
    return folder


def repeated_coordinates(folder):
    halves = sparse.csr_array(MATRIX / 2)
    return sparse.csr_array(
        (halves.data.repeat(2), halves.indices.repeat(2), 2 * halves.indptr), MATRIX.shape
    )


FORMS = {
    "integers": lambda folder: MATRIX.astype(np.int8),
    "lists": lambda folder: MATRIX.tolist(),
    "reversed strides": lambda folder: MATRIX[::-1].copy()[::-1],
    "column-major": lambda folder: np.asfortranarray(MATRIX),
    "read-only": read_only,
    "frame": lambda folder: FRAME.astype({"a": "Int64"}),
    "tensor": lambda folder: torch.tensor(MATRIX, dtype=torch.float32, requires_grad=True),
    "sparse tensor": lambda folder: torch.tensor(MATRIX).to_sparse(),
    "csr": lambda folder: sparse.csr_matrix(MATRIX, dtype=np.float32),
    "csc": lambda folder: sparse.csc_array(MATRIX),
    "repeated coordinates": repeated_coordinates,
    "npy": npy_file,
    "memory map": lambda folder: np.load(npy_file(folder), mmap_mode="r"),
    "parquet": parquet_folder,
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(passes, "BLOCK_BYTES", 500)
    monkeypatch.setattr(parquet, "_DECODED_CELLS", 100)
    monkeypatch.setattr(parquet, "SMALL_BYTES", 2000)
    monkeypatch.setattr(inputs, "CHUNK", 250)
    monkeypatch.setattr(inputs, "BLOCK_BYTES", 2000)


@pytest.mark.parametrize("centre", [None, np.linspace(-1, 2, 7)], ids=["plain", "centred"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_dense_products(form, centre, tmp_path, device):
    rows, expected = as_rows(FORMS[form](tmp_path), device), torch.tensor(MATRIX, device=device)
    if centre is not None:
        centre = torch.tensor(centre, device=device)
        rows, expected = centred(rows, centre, 0.15), expected - centre
    right, left = expected[:3].T.cos(), expected[:, :2].cos()
    torch.testing.assert_close(rows.stack(lambda block: block.dense()), expected)
    torch.testing.assert_close(rows.stack(lambda block: block.norms), expected.norm(dim=1))
    torch.testing.assert_close(rows.times(right), expected @ right)
    torch.testing.assert_close(rows.transposed_times(left), expected.T @ left)


@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
def test_row_maps_compose_in_any_order(form, device):
    matrix = torch.tensor(MATRIX, device=device)
    first = Scaling.about(matrix[0].cos(), 3.0)
    second = Scaling(-matrix[1].exp(), matrix[2].exp(), matrix[3], matrix[4])
    rows = as_rows(form(MATRIX), device).scaled(first).scaled(second)
    expected = second(first(matrix))

    def squares(values, columns, weights):
        return (values.square() * weights).sum()

    total = rows.sum(lambda block: block.cell_sum(squares, block.row_counts))
    torch.testing.assert_close(total, expected.square().sum())
    weighted = rows.stack(lambda block: block.weighted(block.norms).dense())
    torch.testing.assert_close(weighted, expected * expected.norm(dim=1, keepdim=True))


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_a_matrix_is_kept_in_its_own_type(dtype, device):
    parts = as_rows(np.abs(MATRIX).astype(dtype), device).executor.parts
    assert {part.matrix.itemsize for part in parts} == {np.dtype(dtype).itemsize}


def test_the_kernel_for_wide_sparse_rows_agrees_with_scipy():
    matrix = sparse.random_array((300, 100_000), density=1e-3, format="csr", rng=0)
    right, left = rng.standard_normal((100_000, 5)), rng.standard_normal((300, 5))
    np.testing.assert_allclose(as_rows(matrix).times(torch.tensor(right)), matrix @ right)
    np.testing.assert_allclose(as_rows(matrix).transposed_times(torch.tensor(left)), matrix.T @ left)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("step", [1, 2, -1])
def test_float32_rows_are_multiplied_in_float64(order, step):
    matrix = rng.standard_normal((40, 600), dtype=np.float32).copy(order)[::step, 3:518][1:8]
    right, left = rng.standard_normal((515, 5)), rng.standard_normal((7, 5))
    rows = as_rows(matrix)
    np.testing.assert_allclose(rows.times(torch.tensor(right)), matrix @ right, rtol=0, atol=1e-12)
    np.testing.assert_allclose(rows.transposed_times(torch.tensor(left)), matrix.T @ left, rtol=0, atol=1e-12)


def test_a_far_centre_costs_a_sparse_norm_no_digits():
    points = 1e9 + np.random.default_rng(0).standard_normal((200, 5))
    rows = centred(as_rows(sparse.csr_array(points)), torch.full((5,), 1e9, dtype=torch.float64), 4)
    np.testing.assert_allclose(
        rows.stack(lambda block: block.norms), np.linalg.norm(points - 1e9, axis=1), 1e-14
    )


def test_repeated_coordinates_are_summed_on_a_copy():
    matrix = repeated_coordinates(None)
    as_rows(matrix)
    assert matrix.nnz == 2 * np.count_nonzero(MATRIX)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_no_rows_is_one_empty_block(form):
    rows = as_rows(form(np.empty((0, 3))))
    assert rows.transposed_times(torch.empty(0, 2, dtype=torch.float64)).tolist() == [[0, 0]] * 3


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (np.inf, "infinity"), (1e200, "beyond")])
def test_a_bad_value_is_reported_with_its_row(form, value, message):
    matrix = MATRIX.copy()
    matrix[77, 3] = value
    with pytest.raises(ValueError, match=f"Row 77 .*{message}"):
        as_rows(form(matrix))


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (MATRIX * 1j, "complex"),
        (torch.ones(2, 2) * 1j, "complex"),
        (np.empty((3, 0)), "no columns"),
        (np.ones(3), "two dimensions"),
        ([["a"]], "text"),
        (FRAME.assign(town="x"), "'town'"),
        (pd.DataFrame({"a": [1, None], "b": 1.0}).astype({"a": "Int64"}), "missing"),
        (np.ma.masked_equal(MATRIX, 0), "masked"),
        ("table.csv", "Load it"),
    ],
)
def test_what_is_not_a_real_matrix_is_refused(matrix, message):
    with pytest.raises(ValueError, match=message):
        as_rows(matrix)


@pytest.mark.parametrize("device", ["cuda:99", "tpu", "meta"])
def test_a_device_that_is_not_there_is_refused(device):
    with pytest.raises(ValueError, match="device"):
        resolve_device(device)


def test_a_job_too_large_is_refused_with_its_size():
    with pytest.raises(MemoryError, match=r"1,000,000\.0 GB.*Lower k"):
        require_memory(1e15, "The job", "Lower k.", torch.device("cpu"))


def test_threads_keep_the_order_and_restore_torch():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        results = list(map_on_threads(lambda i: (i, torch.get_num_threads()), range(9), torch.device("cpu")))
        assert results == [(i, 1) for i in range(9)]
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
