"""Private SVD of a matrix that lives on a Dask cluster. Needs the `dask` extra."""

import dask.array as da
from distributed import Client

import npm_toolkit as nt

if __name__ == "__main__":
    # These workers are threads, which start at once. Set processes=True for worker processes.
    # For several machines, pass the scheduler's address instead. Their network must be trusted.
    local = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=2, threads_per_worker=1, processes=False, **local):
        spreads = [8, 5, 3] + [1] * 47
        rows = (da.random.default_rng(0).normal(size=(40_000, 50), chunks=(10_000, 50)) * spreads).persist()
        result = nt.private_svd(rows, 3, unit=nt.Row(max_norm=30), epsilon=1, delta=1e-6)
    print("spread along each component:", (result.singular_values / len(rows) ** 0.5).round(1))
    print(result.receipt)
