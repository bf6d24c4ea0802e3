"""Sums over users, for neighbours that differ by all of one user's ratings.

Each user adds one term, which is clipped here, so a query's sensitivity is the largest norm that a term can
have. The caller keeps two promises: all of a user's ratings are one row of one block, each item at most
once; and what a function computes for a user depends only on that user's ratings and on released values.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from npm_toolkit.engine.subspaces import clip_factors, clip_rows
from npm_toolkit.privacy.sensitive import Sensitive

# A Gram matrix is summed over this many users at a time, as dense rows.
_DENSE_USERS = 4096


class Block(Protocol):
    """The ratings of some users: rating j is by user ``rows[j]``, in rising order, of item ``columns[j]``."""

    @property
    def rows(self) -> Tensor: ...
    @property
    def columns(self) -> Tensor: ...
    @property
    def n_rows(self) -> int: ...
    @property
    def n_columns(self) -> int: ...


class Users(Protocol):
    def sum(self, function: Callable[[Any], Tensor]) -> Tensor:
        """Add up `function` of every `Block`."""


def user_total(users: Users, statistic: Callable[[Any], Tensor], cap: float) -> Sensitive:
    """Σ s over the users with a rating, where s is the user's `statistic`, clipped to ±`cap`."""

    def term(block: Block) -> Tensor:
        return statistic(block).clamp(-cap, cap)[_counts(block) > 0].sum()

    return Sensitive(users.sum(term), l2=cap)


def user_gram(users: Users, vectors: Callable[[Any], Tensor]) -> Sensitive:
    """Σ zzᵀ, where z is the user's row of `vectors`, clipped to length 1. A term has norm ‖z‖²."""

    def term(block: Block) -> Tensor:
        clipped = clip_rows(vectors(block), 1.0)[_counts(block) > 0]
        return clipped.T @ clipped

    return Sensitive(users.sum(term), l2=1, symmetric=True)


def item_counts(users: Users) -> Sensitive:
    """For each item, Σ 1/√t over its raters, where t is how many items the rater has. A term has length 1."""
    return item_sums(users, lambda block: _counts(block).double().rsqrt()[block.rows], 1.0)


def item_sums(users: Users, cells: Callable[[Any], Tensor], cap: float) -> Sensitive:
    """Σ x, where x holds the user's `cells` at their items and 0 elsewhere, clipped to length `cap`."""

    def term(block: Block) -> Tensor:
        clipped = _clip_users(block, cells(block), cap)
        return clipped.new_zeros(block.n_columns).index_add_(0, block.columns, clipped)

    return Sensitive(users.sum(term), l2=cap)


def item_products(users: Users, parts: Callable[[Any], tuple[Tensor, Tensor]], cap: float) -> Sensitive:
    """Σ M, where `parts` gives x as in `item_sums` and a vector zⱼ for each rating, and row j of M is xⱼzⱼ.

    Each zⱼ is clipped to length 1, so a term has Frobenius norm at most ‖x‖.
    """

    def term(block: Block) -> Tensor:
        cells, vectors = parts(block)
        scales = _clip_users(block, cells, cap) * clip_factors(vectors.square().sum(dim=1).sqrt(), 1.0)
        # There are many short vectors, and torch is several times as fast along the long side.
        total = vectors.new_zeros(vectors.shape[1], block.n_columns)
        return total.index_add_(1, block.columns.long(), vectors.T * scales).T.contiguous()

    return Sensitive(users.sum(term), l2=cap)


def item_gram(users: Users, cells: Callable[[Any], Tensor]) -> Sensitive:
    """Σ xxᵀ for x as in `item_sums`, clipped to length 1. A term has norm ‖x‖²."""

    def term(block: Block) -> Tensor:
        clipped = _clip_users(block, cells(block), 1.0)
        total = clipped.new_zeros(block.n_columns, block.n_columns)
        sizes = [int(counts.sum()) for counts in _counts(block).split(_DENSE_USERS)]
        chunks = (tensor.split(sizes) for tensor in (block.rows, block.columns, clipped))
        for rows, columns, values in zip(*chunks, strict=True):
            dense = values.new_zeros(min(_DENSE_USERS, block.n_rows), block.n_columns)
            dense[rows % _DENSE_USERS, columns] = values
            total.addmm_(dense.T, dense)
        return total

    return Sensitive(users.sum(term), l2=1, symmetric=True)


def _counts(block: Block) -> Tensor:
    return torch.bincount(block.rows, minlength=block.n_rows)


def _clip_users(block: Block, cells: Tensor, cap: float) -> Tensor:
    norms = cells.new_zeros(block.n_rows).index_add_(0, block.rows, cells.square()).sqrt()
    return cells * clip_factors(norms, cap).index_select(0, block.rows)
