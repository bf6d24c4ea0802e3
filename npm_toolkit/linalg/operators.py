"""What the noisy power method multiplies by: a symmetric matrix, a function, or a stream of rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator
from torch import Tensor

from npm_toolkit.data.limits import FLOAT32_ERROR
from npm_toolkit.data.matrix.inputs import as_rows, require_symmetric
from npm_toolkit.data.matrix.passes import Rows


class Stream:
    """Each product reads the next batch B of rows, and is BᵀB·X over their number."""

    def __init__(self, batches: Iterable[Any], device: torch.device) -> None:
        self._batches: Iterator[Rows] = (as_rows(batch, device) for batch in batches)
        self._next: Rows | None = None
        self._tallest = 0
        self._last: tuple[Tensor, Tensor] | None = None
        if not self.has_more():
            raise ValueError("The stream has no rows.")
        assert self._next is not None
        self.size: int = self._next.n_columns

    def has_more(self) -> bool:
        if self._next is None:
            self._next = next((batch for batch in self._batches if batch.n_rows), None)
        return self._next is not None

    def __call__(self, basis: Tensor) -> Tensor:
        if not self.has_more():
            raise StopIteration
        batch = self._next
        assert batch is not None
        self._next = None
        if batch.n_columns != self.size:
            raise ValueError(f"A batch has {batch.n_columns} columns, and the first had {self.size}.")
        image = batch.sum(lambda block: block.transposed_times(block.times(basis)))
        self._tallest = max(self._tallest, batch.n_rows)
        if self._last:
            # A short batch, as the last often is, would undo the others. The last product fills it up.
            last_basis, last_image = self._last
            image += (self._tallest - batch.n_rows) * last_image @ (last_basis.T @ basis)
        self._last = basis, image / self._tallest
        return self._last[1]


def as_operator(A: Any, start: Any, device: torch.device) -> tuple[Callable[[Tensor], Any], int]:
    """Return a function that multiplies by `A`, and the size of its matrix."""
    if _is_stream(A):
        stream = Stream(A, device)
        return stream, stream.size
    if not callable(A):
        rows = as_rows(A, device)
        require_symmetric(rows, FLOAT32_ERROR)
        return rows.times, rows.n_columns
    if not hasattr(A, "shape"):
        if start is None:
            raise ValueError("A function does not tell the size n of its matrix. Pass a k × n start=.")
        return A, len(start[0])
    if A.shape[0] != A.shape[1]:
        raise ValueError(f"A symmetric operator is square, and this one is {A.shape[0]} × {A.shape[1]}.")
    return (lambda basis: A @ basis.cpu().numpy()) if isinstance(A, LinearOperator) else A, A.shape[0]


def _is_stream(A: Any) -> bool:
    if isinstance(A, Sequence):
        # A list of rows is a matrix, and a list of matrices is a stream.
        return len(A) > 0 and np.ndim(A[0]) == 2
    return isinstance(A, Iterable) and not hasattr(A, "shape")
