"""Containers, read-only installs, narrow encodings and other devices."""

import importlib
import io
import itertools
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
import torch
from scipy import sparse

import npm_toolkit as nt
from npm_toolkit.cli import main
from npm_toolkit.data import devices, limits
from npm_toolkit.data.compiling import kernel
from npm_toolkit.data.matrix import kernels
from npm_toolkit.data.ratings.observed import Observed
from npm_toolkit.privacy import rows
from npm_toolkit.tensors import like_input


@pytest.mark.parametrize(
    ("membership", "folder", "files"),
    [
        ("0::/pod/job", "pod", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:cpu,memory:/docker/1",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_a_containers_limit_is_respected(membership, folder, files, tmp_path, monkeypatch):
    (tmp_path / folder / "job").mkdir(parents=True)
    texts = {"own": membership, f"{folder}/job/memory.max": "max", f"{folder}/memory.stat": f"{files[2]} 100"}
    for name, text in (texts | {f"{folder}/{files[0]}": "1000", f"{folder}/{files[1]}": "700"}).items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(limits, "_ROOT", tmp_path)
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "own")
    assert limits.host_memory() == (400, 1000)


def test_a_kernel_compiles_where_it_cannot_be_cached(capsys):
    # numba has no folder for a function without a file.
    assert kernel("a test")(eval("lambda x: x + 1"))(1) == 2
    assert "compiling a test. Set NUMBA_CACHE_DIR" in capsys.readouterr().err


@pytest.mark.parametrize("damaged", ["*.nbc", "*.nbi"])
def test_a_damaged_cache_is_compiled_anew(damaged, tmp_path, monkeypatch):
    source = tmp_path / "cached.py"
    source.write_text("def double(x): return 2 * x")
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    function = importlib.import_module("cached").double
    monkeypatch.setitem(sys.modules, "cached", sys.modules.pop("cached"))

    def is_reused():
        compiled = kernel("a test")(function)
        assert compiled(2) == 4
        return bool(compiled.stats.cache_hits)

    assert not is_reused()
    (path,) = tmp_path.rglob(damaged)
    for length in (0, path.stat().st_size // 2):
        path.write_bytes(path.read_bytes()[:length])
        assert [is_reused(), is_reused()] == [False, True]


def test_a_kernel_runs_when_its_cache_cannot_be_written(monkeypatch):
    monkeypatch.setattr("numba.core.caching.IndexDataCacheFile.save", Mock(side_effect=OSError("No space")))
    assert kernel("a test")(lambda x: x + 1)(1) == 2


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_AS"), reason="The system does not limit address space.")
@pytest.mark.parametrize(("name", "used"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_a_job_beyond_a_ulimit_is_refused_before_the_charge(name, used):
    ledger = nt.Ledger(1, 1e-6)
    rows = np.ones((2, 100_000))
    process = psutil.Process()
    kind = getattr(psutil, name)
    earlier = process.rlimit(kind)
    process.rlimit(kind, (getattr(process.memory_info(), used) + 10**9, earlier[1]))
    try:
        with pytest.raises(MemoryError, match=r"cpu has [01]\.\d GB free"):
            nt.private_svd(rows, 500, unit=nt.Row(1), epsilon=1, delta=1e-6, ledger=ledger)
    finally:
        process.rlimit(kind, earlier)
    assert ledger.spent == 0


def test_results_print_on_a_narrow_encoding(monkeypatch):
    ledger = nt.Ledger(1, 1e-6)
    result = nt.private_svd(np.ones((9, 2)), 1, unit=nt.Entry(1), epsilon=1, delta=1e-6, ledger=ledger)
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    print(
        result,
        result.receipt,
        ledger,
        ledger.report(),
        nt.forecast(999, 9, 1, epsilon=1, delta=1e-6),
        flush=True,
    )
    assert b"epsilon = 1, delta = 1e-06" in stream.buffer.getvalue()


def test_results_for_an_apple_gpu_are_float32(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: tensor)
    on_mps = Mock(spec=torch.Tensor, device=SimpleNamespace(type="mps"))
    assert like_input(torch.ones(2, dtype=torch.float64), on_mps).dtype == torch.float32


def test_running_out_of_gpu_memory_is_one_line(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(
        "npm_toolkit.cli.demonstration._svd", Mock(side_effect=torch.OutOfMemoryError("CUDA"))
    )
    with pytest.raises(SystemExit):
        main(["demo"])
    assert capsys.readouterr().err.splitlines()[-1].startswith("Error: the device ran out of memory.")


def test_a_private_fit_counts_its_ratings_against_the_memory(monkeypatch, device):
    ratings, ledger = nt.datasets.ratings(2000, 50, 20_000, seed=0), nt.Ledger(1, 1e-6)
    monkeypatch.setattr(devices, "free_bytes", lambda device: 2_000_000)
    with pytest.raises(MemoryError, match="20,000 rows"):
        nt.private_complete(
            ratings, rating_range=(1, 5), items=range(50), epsilon=1, delta=1e-6, ledger=ledger, device=device
        )
    assert ledger.spent == 0


def test_folding_in_unknown_items_gives_sorted_distinct_columns(monkeypatch, device):
    ratings, seen, build = nt.datasets.ratings(300, 9, 900, seed=0), [], Observed.sum
    model = nt.private_complete(ratings, rating_range=(1, 5), items=range(9), epsilon=9, delta=1e-6, seed=0)
    monkeypatch.setattr(Observed, "sum", lambda self, *others: seen.append(self) or build(self, *others))
    mine = model.fold_in((["me"] * 4 + ["you"], ["!", 3, "?", "z", "?"], [5, 5, 5, 5, 1]), device=device)
    assert seen
    assert all(block.columns.tolist() == [3, 9, 10, 11, 9] for block in seen)
    assert mine.predict("me", 0) > mine.predict("you", 0)


def test_values_are_added_at_repeated_places_along_either_side(device):
    places = torch.tensor([2, 0, 2], device=device)
    values = torch.tensor([[1.0, 2], [3, 4], [5, 6]], device=device)
    expected = [[3, 4], [0, 0], [6, 8]]
    assert devices.add_at(values.new_zeros(3, 2), places, values).tolist() == expected
    assert devices.add_at(values.new_zeros(2, 3), places, values.T, dim=1).T.tolist() == expected


def test_a_seeded_run_does_not_hang_on_free_memory(monkeypatch, device):
    X = nt.datasets.spiked(3000, 40, seed=0)

    def fit(free):
        monkeypatch.setattr(devices, "free_bytes", lambda device: free)
        return nt.private_svd(X, 2, unit=nt.Row(1), epsilon=1, delta=1e-6, seed=0, device=device).components

    assert fit(2**22).tolist() == fit(2**40).tolist()


def test_a_handle_on_wide_sparse_rows_compiles_their_product_before_any_charge(monkeypatch):
    loaded = []
    monkeypatch.setattr(rows, "import_module", loaded.append)
    matrix = sparse.eye_array(3, 1000, format="csr")
    rows.ProtectedRows(matrix, nt.Row(1), rows.PrivacyParameters(1, 1e-6), "cpu")
    assert loaded == [kernels.__name__]
    # The kernel compiles nothing more, so each of these must have been compiled with its module.
    for index, value, writable in itertools.product(["i4", "i8"], ["f4", "f8"], [True, False]):
        stored = matrix.astype(value)
        stored.indptr, stored.indices = stored.indptr.astype(index), stored.indices.astype(index)
        stored.data.flags.writeable = writable
        assert kernels.sparse_product(stored, np.ones((1000, 2)), False).tolist() == [[1, 1]] * 3
