import functools
import os

import psutil
import pytest
import torch
import typer.main
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no CUDA device")


@pytest.fixture(scope="session", autouse=True)
def no_needless_waits():
    """No test can see a write reach the disk, and the commands' parsers need to be built only once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        patch.setattr(typer.main, "get_command", functools.cache(typer.main.get_command))
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def dask_cluster():
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    ) as cluster:
        yield cluster


@pytest.fixture
def dask_client(dask_cluster):
    """The default Dask client, for one test, on two worker processes."""
    from distributed import Client

    with Client(dask_cluster) as client:
        client.wait_for_workers(2)
        yield client


@pytest.fixture
def stop_a_worker(dask_client):
    """A function that kills the worker holding the most data, and returns its address. Dask replaces it."""

    def stop():
        holdings = dask_client.has_what()
        address = max(holdings, key=lambda worker: len(holdings[worker]))
        psutil.Process(dask_client.run(os.getpid, workers=[address])[address]).kill()
        return address

    return stop
