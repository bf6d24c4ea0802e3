"""Device placement, as far as a CPU can show it.

With "meta" as torch's default device, a tensor made without naming its device has no values, so it fails here
as it would beside a CUDA tensor.
"""

import pytest
import torch
from scipy import sparse

import npm_toolkit as nt

POINTS = nt.datasets.union_of_subspaces(120, 30, 2, 3, 0.1, seed=0)[0]
RATINGS = nt.datasets.ratings(300, 30, 3000, seed=0)
PRIVATE = {"epsilon": 50, "delta": 1e-6, "device": "cpu"}

CALLS = {
    "engine": lambda: nt.noisy_power_method(POINTS.T @ POINTS, 6, device="cpu").trace,
    "svd by row": lambda: nt.private_svd(POINTS, 2, unit=nt.Row(1), method="power", **PRIVATE).trace,
    "pure svd": lambda: nt.private_svd(POINTS, 2, unit=nt.Row(1), **PRIVATE | {"delta": 0}).trace,
    "svd by entry": lambda: nt.private_svd(POINTS, 2, unit=nt.Entry(1), **PRIVATE).trace,
    "pca": lambda: nt.PrivatePCA(2, bounds=(-1, 1), **PRIVATE).fit(sparse.csr_array(POINTS)).trace_,
    "complete": lambda: nt.complete(RATINGS, device="cpu").trace,
    "private complete": lambda: nt.private_complete(RATINGS, rating_range=(1, 5), rank=2, **PRIVATE).trace,
    "cluster by entry": lambda: nt.private_cluster(POINTS, 2, unit=nt.Entry(0.1), **PRIVATE).trace,
    "landmarks": lambda: nt.private_cluster(POINTS, 2, unit=nt.Row(1), **PRIVATE).trace,
    "cluster by row": lambda: nt.private_cluster(POINTS, 2, unit=nt.Row(1), subspace_dim=3, **PRIVATE).trace,
}


@pytest.mark.parametrize("name", CALLS)
def test_every_tensor_is_made_on_the_device_asked_for(name):
    with torch.device("meta"):
        trace = CALLS[name]()
    assert trace[-1].coherence > 0.99
