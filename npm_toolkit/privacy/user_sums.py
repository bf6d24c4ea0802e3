"""Sums over users, for neighbours that differ by all of one user's ratings.

Each user adds one term, which is clipped here, so a query's sensitivity is the largest norm that a term can
have. All of a user's ratings are one row of one block, each item at most once. The functions that are given
here come from the handles in `users` and `ratings`, and never from a caller.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from npm_toolkit.data.devices import add_at
from npm_toolkit.data.executor import Executor
from npm_toolkit.data.ratings.observed import Observed
from npm_toolkit.privacy.budget import Sensitive
from npm_toolkit.privacy.clipping import clip_factors, clip_rows, normalized

# A Gram matrix is summed over this many users at a time, as dense rows.
_DENSE_USERS = 4096
# A sparse product is faster while it has this many times fewer terms than the dense one.
_SPARSE_COST = 100


def user_total(users: Executor, statistic: Callable[[Any], Tensor], cap: float) -> Sensitive:
    """Σ s over the users with a rating, where s is the user's `statistic`, clipped to ±`cap`."""

    def term(block: Observed) -> Tensor:
        return statistic(block).clamp(-cap, cap).where(block.counts > 0, 0).sum()

    return Sensitive(users.sum(term), l2=cap)


def user_gram(users: Executor, vectors: Callable[[Any], Tensor]) -> Sensitive:
    """Σ zzᵀ, where z is the user's row of `vectors`, clipped to length 1. A term has norm ‖z‖²."""

    def term(block: Observed) -> Tensor:
        clipped = clip_rows(vectors(block), 1.0).where(block.counts[:, None] > 0, 0)
        return clipped.T @ clipped

    return Sensitive(users.sum(term), l2=1, symmetric=True)


def item_sums(users: Executor, cells: Callable[[Any], Tensor], cap: float) -> Sensitive:
    """Σ x, where x holds the user's `cells` at their items and 0 elsewhere, clipped to length `cap`."""

    def term(block: Observed) -> Tensor:
        clipped = _clip_users(block, cells(block), cap)
        return add_at(clipped.new_zeros(block.n_columns), block.columns, clipped)

    return Sensitive(users.sum(term), l2=cap)


def item_products(users: Executor, parts: Callable[[Any], tuple[Tensor, Tensor]], cap: float) -> Sensitive:
    """Σ M, where `parts` gives x as in `item_sums` and a vector zⱼ for each rating, and row j of M is xⱼzⱼ.

    Each zⱼ is clipped to length 1, so a term has Frobenius norm at most ‖x‖.
    """

    def term(block: Observed) -> Tensor:
        cells, vectors = parts(block)
        scales = _clip_users(block, cells, cap) * clip_factors(vectors.square().sum(dim=1).sqrt(), 1.0)
        # There are many short vectors, and torch is several times as fast along the long side.
        total = vectors.new_zeros(vectors.shape[1], block.n_columns)
        return add_at(total, block.columns.long(), vectors.T * scales, dim=1).T.contiguous()

    return Sensitive(users.sum(term), l2=cap)


def item_power_step(users: Executor, cells: Callable[[Any], Tensor], basis: Tensor) -> Sensitive:
    """Σ x zᵀ for x as in `item_sums`, clipped to length 1, and z = Qᵀx scaled to length 1 at most."""

    def term(block: Observed) -> Tensor:
        clipped = _clip_users(block, cells(block), 1.0)
        by_item = replace(block, values=clipped).transposed()
        return by_item.sum(clip_rows(normalized(block.sum(basis, clipped), 1.0), 1.0), by_item.values)

    return Sensitive(users.sum(term), l2=1)


def item_gram(users: Executor, cells: Callable[[Any], Tensor]) -> Sensitive:
    """Σ xxᵀ for x as in `item_sums`, clipped to length 1. A term has norm ‖x‖²."""

    def term(block: Observed) -> Tensor:
        clipped = _clip_users(block, cells(block), 1.0)
        if _SPARSE_COST * float(block.counts.double().square().sum()) < block.n_rows * block.n_columns**2:
            rows = replace(block, values=clipped).to_scipy()
            return torch.from_numpy((rows.T @ rows).toarray()).to(clipped.device)
        total = clipped.new_zeros(block.n_columns, block.n_columns)
        sizes = [int(counts.sum()) for counts in block.counts.split(_DENSE_USERS)]
        chunks = (tensor.split(sizes) for tensor in (block.rows, block.columns, clipped))
        for rows, columns, values in zip(*chunks, strict=True):
            dense = values.new_zeros(min(_DENSE_USERS, block.n_rows), block.n_columns)
            dense[rows % _DENSE_USERS, columns] = values
            total.addmm_(dense.T, dense)
        return total

    return Sensitive(users.sum(term), l2=1, symmetric=True)


def _clip_users(block: Observed, cells: Tensor, cap: float) -> Tensor:
    return cells * block.of_rows(clip_factors(block.norms(cells), cap))
