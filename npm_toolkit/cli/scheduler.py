"""Hand data that a command has opened to a Dask cluster."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import accumulate, pairwise
from typing import Any

from npm_toolkit import reading
from npm_toolkit.data.limits import CHUNK


@contextmanager
def on_cluster(
    data: Any, address: str | None, groups: Any = False, texts: Collection[str] | None = None
) -> Iterator[tuple[Any, Any]]:
    """Yield `data` as a Dask collection while connected to the scheduler, or as it is if there is none.

    A Parquet data set becomes an array of numbers, or with `texts` a frame that holds those as text.
    `groups` is yielded with it. On the cluster, a series of ids becomes a column, whose name takes its place.
    """
    if address is None:
        yield data, groups
        return
    if not find_spec("distributed"):
        raise ValueError("--scheduler needs Dask. Install npm-toolkit[dask].")
    from distributed import Client

    with Client(address):
        if isinstance(groups, str | bool):
            yield _as_collection(data, texts), groups
        else:
            yield _as_collection(data, texts or (), groups), groups.name


def _as_collection(data: Any, texts: Collection[str] | None = None, ids: Any = None) -> Any:
    """Workers read .npy and Parquet files themselves, so they need them at the same path."""
    import dask.array
    import dask.dataframe
    import numpy as np
    import pandas as pd
    import scipy.sparse

    from npm_toolkit.data.matrix.inputs import as_matrix
    from npm_toolkit.data.matrix.parquet_files import files_of, read_file

    if hasattr(data, "get_fragments"):
        files = list(files_of(data, data.schema.names))
        frames = [
            dask.delayed(reading.to_frame)(dask.delayed(read_file)(*file), texts or ()) for file in files
        ]
        meta = reading.to_frame(data.schema.empty_table(), texts or ())
        if ids is not None:
            ends = pairwise(accumulate((file.metadata.num_rows for file, _ in files), initial=0))
            own_ids = (ids[start:stop] for start, stop in ends)
            frames = list(map(dask.delayed(_with_ids), frames, own_ids))
            meta = _with_ids(meta, ids[:0])
        frame = dask.dataframe.from_delayed(frames or [dask.delayed(meta)], meta=meta)
        return frame.to_dask_array(True) if texts is None else frame
    if ids is not None:
        data = _with_ids(pd.DataFrame(data), ids)
    if isinstance(data, pd.DataFrame):
        return dask.dataframe.from_pandas(data, chunksize=CHUNK // data.shape[1])
    height = max(CHUNK // data.shape[1], 1)
    if scipy.sparse.issparse(data):
        height = max(CHUNK * data.shape[0] // max(data.nnz, 1), 1)
        return dask.array.from_array(scipy.sparse.csr_matrix(as_matrix(data)), (height, -1), asarray=False)
    if not isinstance(data, np.memmap):
        return dask.array.from_array(data, (height, -1))
    chunks = dask.array.core.normalize_chunks((height, -1), data.shape)
    return dask.array.map_blocks(
        _read_block, str(data.filename), chunks=chunks, meta=np.empty((0, 0), data.dtype)
    )


def _with_ids(frame: Any, ids: Any) -> Any:
    return frame.assign(**{ids.name: ids.astype("string").array})


def _read_block(path: str, block_info: Any) -> Any:
    import numpy as np

    (start, stop), _ = block_info[None]["array-location"]
    return np.array(np.load(path, mmap_mode="r")[start:stop])
