"""Ways to store a pair of neighbours, each of which sends it through other code than a small array."""

import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor

from npm_toolkit.audit.neighbours import Pair
from npm_toolkit.data import devices
from npm_toolkit.data.matrix import blocks, inputs, parquet, passes
from npm_toolkit.data.ratings import user_blocks
from npm_toolkit.privacy import rows

# Longer than a vector register and no multiple of one, so that compiled loops have a body and a remainder.
LONG = 131
# Odd, so that every other row starts off the alignment that BLAS prefers.
SHORT = 7
# Data is cut into about this many parts, files or partitions, and a part into this many blocks.
_PIECES = 3


@dataclass(frozen=True)
class Form:
    """`store` holds both neighbours in this form while it is open. It may need an optional `package`."""

    name: str
    store: Callable[[Pair], AbstractContextManager[Pair]]
    package: str | None = None

    @property
    def available(self) -> bool:
        return self.package is None or find_spec(self.package) is not None


def matrix_forms(pair_of: Callable[[int], Pair]) -> dict[Form, Pair]:
    """Every form of a matrix. `pair_of` makes neighbours with that many columns, exact in float32."""
    short, long = pair_of(SHORT), pair_of(LONG)
    return {
        LONG_FLOAT32: long,
        COMPILED: long,
        **dict.fromkeys((COLUMN_MAJOR, BLOCKS, SPARSE_PARTS, PARQUET, DASK_ARRAY), short),
    }


def table_forms(pair: Pair) -> dict[Form, Pair]:
    """Every form of neighbours that are data frames."""
    return dict.fromkeys((BLOCKS, PARQUET, DASK_FRAME, MOVING_DASK_FRAME), pair)


def rating_forms(pair: Pair) -> dict[Form, Pair]:
    """Every form of ratings, from neighbours that are (users, items, values)."""
    types = {"user": str, "item": str, "rating": float}
    first, last = (pd.DataFrame(dict(zip(types, columns, strict=True))).astype(types) for columns in pair)
    return dict.fromkeys((USER_BLOCKS, UNEVEN, DASK_FRAME), (first, last))


def _height(pair: Pair) -> int:
    """Both neighbours are cut at the same rows, so an added row pushes others over the edges."""
    return math.ceil(len(pair[1]) / _PIECES)


@contextmanager
def _laid_out(pair: Pair, dtype: type, order: Any) -> Iterator[Pair]:
    stored: list[np.ndarray] = [np.array(matrix, dtype, order=order) for matrix in pair]
    if not all(map(partial(np.array_equal, equal_nan=True), stored, pair)):
        raise ValueError(f"The pair is not exact in {dtype.__name__}, so it may not be neighbours there.")
    yield stored[0], stored[1]


# The next forms lower the sizes at which data is cut, which would otherwise take up to 256 MB for each run.
@contextmanager
def _in_blocks(pair: Pair) -> Iterator[Pair]:
    size = 8 * pair[1].shape[1] * _height(pair)
    with (
        patch.object(inputs, "CHUNK", size // 8),
        patch.object(passes, "BLOCK_BYTES", size // _PIECES),
    ):
        yield pair


@contextmanager
def _compiled_with_the_added_row(pair: Pair) -> Iterator[Pair]:
    with patch.object(rows, "BLOCK_CELLS", pair[1].size):
        yield pair


@contextmanager
def _in_sparse_parts(pair: Pair) -> Iterator[Pair]:
    first, last = map(sparse.csr_array, pair)
    size = (last.data.nbytes + last.indices.nbytes) // _PIECES
    with (
        patch.object(inputs, "BLOCK_BYTES", size),
        patch.object(devices, "SMALL_BYTES", size),
        patch.object(blocks, "CACHED_BYTES", 0),
    ):
        yield first, last


@contextmanager
def _rounded_unevenly(pair: Pair) -> Iterator[Pair]:
    """Make products sum every other entry in reverse order, to imitate a BLAS that rounds by position."""

    def product(left: Tensor, right: Tensor) -> Tensor:
        result = torch.matmul(left, right)
        if left.ndim == 2 and right.ndim == 2 and left.layout == right.layout == torch.strided:
            backwards = torch.matmul(left.flip(1), right.flip(0))
            result[1::2, ::2] = backwards[1::2, ::2]
            result[::2, 1::2] = backwards[::2, 1::2]
        return result

    with patch.object(Tensor, "__matmul__", product):
        yield pair


@contextmanager
def _in_user_blocks(pair: Pair) -> Iterator[Pair]:
    with patch.multiple(user_blocks, BLOCK_RATINGS=_height(pair), CHUNK=_height(pair)):
        yield pair


@contextmanager
def _in_parquet(pair: Pair) -> Iterator[Pair]:
    """A folder of files with two row groups each, which are decoded a file's worth at a time."""
    height = _height(pair)
    size = 8 * pair[1].shape[1] * height
    with tempfile.TemporaryDirectory() as root, patch.object(parquet, "SMALL_BYTES", size):
        folders = Path(root, "first"), Path(root, "last")
        for folder, data in zip(folders, pair, strict=True):
            folder.mkdir()
            frame = pd.DataFrame(data).rename(columns=str)
            for number, start in enumerate(range(0, len(frame), height)):
                piece = frame.iloc[start : start + height]
                piece.to_parquet(folder / f"{number}.parquet", index=False, row_group_size=(height + 1) // 2)
        yield folders


@contextmanager
def _in_dask_array(pair: Pair) -> Iterator[Pair]:
    """The chunks cut through rows too, and a row must be whole before it is clipped."""
    import dask.array

    chunks = _height(pair), math.ceil(pair[1].shape[1] / 2)
    with dask.config.set(scheduler="synchronous"):
        yield dask.array.from_array(pair[0], chunks), dask.array.from_array(pair[1], chunks)


@contextmanager
def _in_dask_frame(pair: Pair) -> Iterator[Pair]:
    """Rows are dealt to the partitions in turn, so each holds some of one person's rows."""
    import dask.dataframe

    dealt = (frame.iloc[np.argsort(np.arange(len(frame)) % _PIECES, kind="stable")] for frame in pair)
    first, last = (dask.dataframe.from_pandas(frame.reset_index(drop=True), _PIECES) for frame in dealt)
    with dask.config.set(scheduler="synchronous"):
        yield first, last


@contextmanager
def _in_moving_dask_frame(pair: Pair) -> Iterator[Pair]:
    """Each computation deals the rows to the partitions anew, as a merge and a repartitioning may."""
    import dask.dataframe

    rng = np.random.default_rng(0)

    def dealt(frame: pd.DataFrame) -> list[pd.DataFrame]:
        return [frame.iloc[places] for places in np.array_split(rng.permutation(len(frame)), _PIECES)]

    def moving(frame: pd.DataFrame) -> Any:
        return dask.dataframe.from_delayed(list(dask.delayed(dealt, nout=_PIECES)(frame)), meta=frame[:0])

    with dask.config.set(scheduler="synchronous"):
        yield moving(pair[0]), moving(pair[1])


LONG_FLOAT32 = Form("long float32 rows", lambda pair: _laid_out(pair, np.float32, "C"))
COMPILED = Form("long rows that one more row sends to the compiled rounding", _compiled_with_the_added_row)
COLUMN_MAJOR = Form("column-major order", lambda pair: _laid_out(pair, np.float64, "F"))
BLOCKS = Form("several blocks and parts", _in_blocks)
SPARSE_PARTS = Form("several sparse parts, in the compiled product", _in_sparse_parts)
UNEVEN = Form("products that round odd rows differently", _rounded_unevenly)
PARQUET = Form("Parquet files", _in_parquet)
DASK_ARRAY = Form("a Dask array", _in_dask_array, "dask")
USER_BLOCKS = Form("several blocks of users", _in_user_blocks)
DASK_FRAME = Form("a Dask data frame", _in_dask_frame, "dask")
MOVING_DASK_FRAME = Form("a Dask frame whose partitions change between passes", _in_moving_dask_frame, "dask")
