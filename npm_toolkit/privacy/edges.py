"""The handle for `Edge`: the products of `Entry(1, symmetric=True)`, randomized response, or some of each."""

from typing import Any, Self

import numpy as np
import torch
from scipy import sparse

from npm_toolkit.data.devices import Device, resolve_device
from npm_toolkit.data.frames import aligned_by_label
from npm_toolkit.data.matrix.blocks import Block, SparseBlock
from npm_toolkit.data.matrix.inputs import as_rows, open_rows
from npm_toolkit.data.matrix.passes import Rows
from npm_toolkit.privacy.accounting import Cost
from npm_toolkit.privacy.budget import Budget, response_scale
from npm_toolkit.privacy.entries import ProtectedCells
from npm_toolkit.privacy.noise import flip_chance
from npm_toolkit.privacy.receipt import Noisy


class ProtectedEdges(ProtectedCells):
    """A graph whose nodes are public, and whose edges are not."""

    _graph: sparse.csr_array

    def _opened(self, X: Any, device: Device) -> Rows:
        self._graph = adjacency(X)
        return open_rows(self._graph, resolve_device(device, X))

    @property
    def can_respond(self) -> bool:
        """Whether the ledger, if there is one, has all of this call's ε left in its pure reserve."""
        return self._whole.holds(Cost(self._whole.guarantee.epsilon))

    def flip_chance(self, spent: float = 0.0) -> float:
        """Return the chance of a flip once this part of ε is spent. This reads no data and costs nothing."""
        return flip_chance(response_scale((1 - spent) * self._whole.guarantee.epsilon))

    def respond(self) -> sparse.csr_array:
        """Spend all of ε, or what `degrees` left, on flipping each pair. Return the upper triangle."""
        return _flipped(
            self._whole.branches[0] if self._whole.branches else self._whole, self._graph, "flipped pairs"
        )

    def can_split(self, part: float) -> bool:
        """Say whether the ledger, if there is one, has room for `degrees` and `split`."""
        return self._whole.holds(self._whole.fork_cost(part))

    def degrees(self, part: float) -> Noisy:
        """Spend `part` of ε on the degrees, two of which an edge moves by 1. `split` or `respond` follows."""
        counts = torch.from_numpy(np.diff(self._graph.indptr).astype(np.float64))
        return self._whole.fork(counts, 2, part, "degrees")

    def split(self, order: np.ndarray, n_hubs: int) -> tuple[sparse.csr_array, Self]:
        """Renumber the nodes in this public `order`, and flip the pairs that hold one of the first `n_hubs`.

        Returns the flipped upper triangle, and a handle on the other pairs. No pair is in both, so each gets
        the whole budget left after `degrees`. The first branch can respond only once, so this method succeeds
        at most once, and never after `respond`.
        """
        if not np.array_equal(np.sort(order), np.arange(self.n_rows)):
            raise RuntimeError("A split needs every node once.")
        for_hubs, for_others = self._whole.branches
        graph = self._graph[order][:, order]
        flipped = _flipped(for_hubs, graph[:n_hubs], "flipped pairs of hubs")
        others = graph[n_hubs:, n_hubs:]
        rows = self._in_safe_blocks(open_rows(others, self.device))
        n = rows.n_rows
        return flipped, self._view(_graph=others, _rows=rows, _budget=for_others, n_rows=n, n_columns=n)


def _flipped(budget: Budget, first_rows: sparse.csr_array, name: str) -> sparse.csr_array:
    """Flip each pair i < j whose i is one of these first rows of a graph. One edge is at most one pair."""
    height, n = first_rows.shape
    return from_pair_numbers(budget.respond(pair_numbers(first_rows), int(_firsts(n)[height]), name), n)


def released_rows(released: sparse.csr_array, device: torch.device) -> Rows:
    """Give a mechanism, which cannot open a matrix itself, the products with flipped pairs."""
    return as_rows(released, device)


def adjacency(matrix: Any) -> sparse.csr_array:
    """Return 1 for each entry off the diagonal that is not 0, in memory. Refuse a directed graph."""
    rows = as_rows(aligned_by_label(matrix), "cpu")
    if rows.n_rows != rows.n_columns:
        raise ValueError(
            f"A graph's adjacency matrix is square, and this one is {rows.n_rows:,} × {rows.n_columns:,}. "
            "For a list of edges, build the matrix with scipy.sparse.coo_array."
        )
    cells = sparse.vstack(rows.collect(_stored), format="csr")
    own = np.repeat(np.arange(rows.n_rows, dtype=cells.indices.dtype), np.diff(cells.indptr))
    marks = ((cells.data != 0) & (cells.indices != own)).astype(np.float64)
    graph = sparse.csr_array((marks, cells.indices.copy(), cells.indptr.copy()), shape=cells.shape)
    graph.eliminate_zeros()
    mirrored = graph.T.tocsr()
    if not (
        np.array_equal(graph.indptr, mirrored.indptr) and np.array_equal(graph.indices, mirrored.indices)
    ):
        raise ValueError("The matrix is not symmetric, and Edge is for undirected graphs. Pass A + A.T.")
    return graph


def pair_numbers(graph: sparse.csr_array) -> np.ndarray:
    """Number the pairs i < j row by row, and return those of the edges, in order."""
    upper = sparse.triu(graph, 1, format="coo")
    return np.sort(_firsts(graph.shape[1])[upper.row] + upper.col - upper.row - 1)


def from_pair_numbers(numbers: np.ndarray, n: int) -> sparse.csr_array:
    """Return the upper triangle that has these pairs."""
    firsts = _firsts(n)
    offsets = np.searchsorted(numbers, firsts)
    columns = numbers - np.repeat(firsts[:-1] - np.arange(n) - 1, np.diff(offsets))
    index = np.int32 if max(n, len(numbers)) < 2**31 else np.int64
    cells = np.ones(len(numbers), np.int8), columns.astype(index), offsets.astype(index)
    return sparse.csr_array(cells, shape=(n, n))


def _firsts(n: int) -> np.ndarray:
    """Return the number of each row's first pair, and then the count of all pairs."""
    return np.r_[0, np.cumsum(np.arange(n - 1, -1, -1))]


def _stored(block: Block) -> sparse.csr_array:
    return block.matrix if isinstance(block, SparseBlock) else sparse.csr_array(block.dense().numpy())
