"""Hand data that a command has opened to a Dask cluster."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

# Large enough to outweigh a task's overhead, and small enough for any worker.
_CHUNK_CELLS = 2**22


@contextmanager
def on_cluster(data: Any, address: str | None, *, texts: Collection[str] | None = None) -> Iterator[Any]:
    """Yield `data` as a Dask collection while connected to the scheduler, or as it is if there is none.

    A Parquet data set becomes an array of numbers, or with `texts` a frame that holds those as text.
    """
    if address is None:
        yield data
        return
    if not find_spec("distributed"):
        raise ValueError("--scheduler needs Dask. Install npm-toolkit[dask].")
    from distributed import Client

    with Client(address):
        yield _as_collection(data, texts)


def _as_collection(data: Any, texts: Collection[str] | None = None) -> Any:
    """Workers read .npy and Parquet files themselves, so they need them at the same path."""
    import dask.array
    import dask.dataframe
    import numpy as np
    import pandas as pd
    import scipy.sparse

    from npm_toolkit.data.matrix.inputs import as_matrix
    from npm_toolkit.data.matrix.parquet_files import files_of, read_file
    from npm_toolkit.io.matrices import to_frame

    if isinstance(data, pd.DataFrame):
        return dask.dataframe.from_pandas(data, chunksize=_CHUNK_CELLS // data.shape[1])
    if hasattr(data, "get_fragments"):
        # Dask's own reader may sort the files otherwise, and rows would part from their people's ids.
        files = [
            dask.delayed(to_frame)(dask.delayed(read_file)(*file), texts or ())
            for file in files_of(data, data.schema.names)
        ]
        meta = to_frame(data.schema.empty_table(), texts or ())
        frame = dask.dataframe.from_delayed(files or [dask.delayed(meta)], meta=meta)
        return frame.to_dask_array(True) if texts is None else frame
    height = max(_CHUNK_CELLS // data.shape[1], 1)
    if scipy.sparse.issparse(data):
        height = max(_CHUNK_CELLS * data.shape[0] // max(data.nnz, 1), 1)
        return dask.array.from_array(scipy.sparse.csr_matrix(as_matrix(data)), (height, -1), asarray=False)
    if not isinstance(data, np.memmap):
        return dask.array.from_array(data, (height, -1))
    chunks = dask.array.core.normalize_chunks((height, -1), data.shape)
    return dask.array.map_blocks(
        _read_block, str(data.filename), chunks=chunks, meta=np.empty((0, 0), data.dtype)
    )


def _read_block(path: str, block_info: Any) -> Any:
    import numpy as np

    (start, stop), _ = block_info[None]["array-location"]
    return np.array(np.load(path, mmap_mode="r")[start:stop])
