"""Sum a function over blocks of rows. Every pass over a matrix goes through here."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from npm_toolkit.data.matrix.blocks import Block
from npm_toolkit.data.matrix.parts import DensePart, Part
from npm_toolkit.runtime.distributed import collect, sum_over
from npm_toolkit.runtime.threads import map_on_threads

BlockFunction = Callable[[Block], Tensor]
Ball = tuple[Tensor, float]


@dataclass(frozen=True)
class Rows:
    """A matrix in memory, on disk or on a Dask cluster.

    A function given to `sum` or `stack` may run on any worker and more than once, so it draws no noise.
    Under `Row` privacy `n_rows` is private, and only the query that counts rows reads it.
    If `loaded_in_turn`, each of `parts` is a function that loads several, for one pass.
    """

    parts: Sequence[Any]
    n_rows: int
    n_columns: int
    device: torch.device
    distributed: bool = False
    loaded_in_turn: bool = False
    ball: Ball | None = None

    def sum(self, function: BlockFunction, *, min_rows: int = 1) -> Tensor:
        """Add up `function` of every block. Raise `min_rows` when each result is large."""
        on_part = partial(_reduce, _total, function, self.ball, min_rows)
        if self.distributed:
            return sum_over(self.parts, on_part)
        return _total(self._on_threads(on_part))

    def stack(self, function: BlockFunction) -> Tensor:
        """Join `function` of every block, in the order of the rows."""
        on_part = partial(_reduce, _joined, function, self.ball, 1)
        if self.distributed:
            return _joined(collect(self.parts, on_part))
        return _joined(self._on_threads(on_part))

    def times(self, right: Tensor) -> Tensor:
        """Return X·right."""
        right = self.operand(right)
        return self.stack(lambda block: block.times(right))

    def transposed_times(self, left: Tensor) -> Tensor:
        """Return Xᵀ·left."""
        return self.sum(lambda block: block.transposed_times(left[block.rows]))

    def operand(self, right: Tensor) -> Tensor:
        """Return `right` in the layout that the blocks multiply fastest: by rows if they are sparse."""
        return right.T.contiguous().T if isinstance(self.parts[0], DensePart) else right.contiguous()

    def centred_on(self, centre: Tensor, radius: float = math.inf) -> "Rows":
        """Return the stored rows less `centre`, ready to be clipped to `radius`. Sparse rows stay sparse."""
        return replace(self, ball=(centre, radius))

    def _on_threads(self, on_part: Callable[[Part], Tensor]) -> Iterator[Tensor]:
        for load in self.parts if self.loaded_in_turn else [lambda: self.parts]:
            yield from map_on_threads(on_part, load(), self.device)


def _reduce(
    combine: Callable[[Iterable[Tensor]], Tensor],
    function: BlockFunction,
    ball: Ball | None,
    min_rows: int,
    part: Part,
) -> Tensor:
    blocks = part.blocks(min_rows)
    return combine(function(block if ball is None else block.minus(*ball)) for block in blocks)


def _total(terms: Iterable[Tensor]) -> Tensor:
    terms = iter(terms)
    total = next(terms)
    for index, term in enumerate(terms):
        # The first term may share memory with the input.
        total = total.add_(term) if index else total + term
    return total


def _joined(pieces: Iterable[Tensor]) -> Tensor:
    return torch.cat(list(pieces))
