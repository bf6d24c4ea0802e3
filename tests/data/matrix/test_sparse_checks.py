import numpy as np
import pytest
import torch
from scipy import sparse

import npm_toolkit as nt
from npm_toolkit.data import devices
from npm_toolkit.data.matrix.inputs import as_matrix
from npm_toolkit.reading.rating_input import as_ratings

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
DENSE = np.arange(1.0, 25).reshape(4, 6)


@pytest.mark.parametrize("read", [as_matrix, as_ratings])
@pytest.mark.parametrize("value", [-1, 10**6])
@pytest.mark.parametrize(
    ("form", "part"),
    [("csr", "indices"), ("csr", "indptr"), ("csc", "indices"), ("bsr", "indices"), ("coo", "row")],
)
def test_scipy_indices_out_of_range_are_refused(read, value, form, part):
    matrix = sparse.coo_array(DENSE).asformat(form)
    read(matrix)
    getattr(matrix, part)[-1] = value
    with pytest.raises(ValueError, match="damaged"):
        read(matrix)


@pytest.mark.parametrize("read", [as_matrix, as_ratings])
@pytest.mark.parametrize(
    ("layout", "block", "part"),
    [
        (torch.sparse_coo, None, "_indices"),
        (torch.sparse_csr, None, "col_indices"),
        (torch.sparse_csc, None, "ccol_indices"),
        (torch.sparse_bsc, (2, 3), "row_indices"),
    ],
)
def test_torch_indices_out_of_range_are_refused(read, layout, block, part):
    tensor = torch.tensor(DENSE).to_sparse(layout=layout, blocksize=block)
    read(tensor)
    getattr(tensor, part)()[-1] = 10**6
    with pytest.raises(ValueError, match="damaged"):
        read(tensor)


def private_complete(matrix):
    return nt.private_complete(matrix, rating_range=(1, 5), epsilon=1, delta=1e-6)


@pytest.mark.parametrize("use", [as_matrix, nt.complete, nt.recommender, private_complete])
@pytest.mark.parametrize(("side", "cause"), [(10**9, "the limit is"), (10**8 - 1, "needs about")])
def test_a_vast_shape_is_refused_before_anything_is_allocated(monkeypatch, use, side, cause):
    monkeypatch.setattr(devices, "free_bytes", lambda device: 8 * 10**9)
    monkeypatch.setattr("npm_toolkit.data.limits.host_memory", lambda: (8 * 10**9, 8 * 10**9))
    with pytest.raises((ValueError, MemoryError), match=cause):
        use(sparse.coo_array(([1.0, 2], ([0, 1], [0, 1])), shape=(side, side)))


@pytest.mark.parametrize("read", [as_matrix, as_ratings])
def test_damaged_lists_diagonals_and_offsets_are_refused(read):
    wide, vast, uneven = (sparse.lil_array(DENSE) for _ in range(3))
    vast.rows[0][-1] = 10**12
    wide.rows[0][-1] = 10**6
    uneven.rows[0].pop()
    diagonals = sparse.dia_array(DENSE)
    diagonals.offsets = diagonals.offsets[:-1]
    # SciPy's own check passes these offsets.
    falling = sparse.csr_array(DENSE)
    falling.indptr[-1] = 0
    for matrix in wide, vast, uneven, diagonals, falling:
        with pytest.raises(ValueError, match="damaged"):
            read(matrix)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int8])
@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_a_sparse_tensor_of_any_layout_keeps_its_cells(layout, dtype):
    block = (2, 3) if layout.startswith("b") else None
    tensor = torch.tensor(DENSE).to(dtype)
    tensor = tensor.to_sparse(layout=getattr(torch, f"sparse_{layout}"), blocksize=block)
    np.testing.assert_array_equal(as_matrix(tensor).toarray(), DENSE)
    np.testing.assert_array_equal(as_ratings(tensor).values, DENSE.ravel())
