"""Sums over users, for neighbours that differ by all of one user's ratings.

Each user adds one term, which is clipped here, so a query's sensitivity is the largest norm that a term can
have. All of a user's ratings are one row of one block, each item at most once. The functions that are given
here come from the handles in `users` and `ratings`, and never from a caller.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npm_toolkit.data.devices import add_at
from npm_toolkit.data.executor import Executor
from npm_toolkit.data.ratings.observed import Observed
from npm_toolkit.privacy.budget import Sensitive
from npm_toolkit.privacy.clipping import clip_factors, clip_rows, normalized, row_norms, unit_factors

# A Gram matrix is summed over this many users at a time, as dense rows.
_DENSE_USERS = 4096
# The sparse product is used if its terms × _SPARSE_COST are fewer than the dense product's terms.
_SPARSE_COST = 100


def user_vectors(users: Executor, vectors: Callable[[Any], Tensor], cap: float) -> Sensitive:
    """Σ v over the users with a rating, where v is the user's row of `vectors`, clipped to length `cap`."""
    return Sensitive(users.sum(lambda block: _clip_rated(block, vectors(block), cap).sum(dim=0)), l2=cap)


def user_gram(users: Executor, vectors: Callable[[Any], Tensor]) -> Sensitive:
    """Σ zzᵀ, where z is the user's row of `vectors`, clipped to length 1. A term has norm ‖z‖²."""

    def term(block: Observed) -> Tensor:
        clipped = _clip_rated(block, vectors(block), 1.0)
        return clipped.T @ clipped

    return Sensitive(users.sum(term), l2=1, symmetric=True)


def item_sums(users: Executor, cells: Callable[[Any], Tensor]) -> Sensitive:
    """Σ X, where X has the user's columns of `cells` as the rows of their items, and is clipped to norm 1.

    `cells` has a number, or a column of them, for each rating: torch is faster along the long side.
    """

    def term(block: Observed) -> Tensor:
        clipped = _clip_users(block, cells(block))
        total = clipped.new_zeros(*clipped.shape[:-1], block.n_columns)
        return add_at(total, block.columns.long(), clipped, dim=-1).t().contiguous()

    return Sensitive(users.sum(term), l2=1.0)


class Gradient(NamedTuple):
    """A user's term has the row w·(e·z − [0, B·d]) at each of their items.

    `weights` w and `errors` e have an entry for each rating, `vectors` z and `matrices` B one for each user,
    and the public `design` a row d for each item.
    """

    weights: Tensor
    errors: Tensor
    vectors: Tensor
    matrices: Tensor
    design: Tensor


def item_gradients(users: Executor, parts: Callable[[Any], Gradient], cap: float) -> Sensitive:
    """Σ of the users' `Gradient` terms, each clipped to the Frobenius norm `cap`. No term is ever formed."""

    def term(block: Observed) -> Tensor:
        weights, errors, z, B, design = parts(block)
        cells = weights * errors
        first = block.norms(cells) * row_norms(z)
        cross = (z[:, None, 1:] @ B)[:, 0] * block.sum(design, weights * cells)
        grams = block.grams(design, weights.square())
        squares = first.square() - 2 * cross.sum(dim=1) + (B @ grams * B).sum(dim=(1, 2))
        # The two parts of a term may cancel, and its rounding error is in proportion to their sizes.
        sizes = first + (B.square().sum(dim=(1, 2)) * grams.diagonal(dim1=1, dim2=2).sum(dim=1)).sqrt()
        kept = clip_factors(1 / unit_factors(squares.clamp(min=0).sqrt(), sizes), cap)

        order = torch.arange(len(cells), device=cells.device)
        by_item = replace(block, values=order).transposed()
        total = by_item.sum(z * kept[:, None], cells[by_item.values])
        weights = (weights * block.of_rows(kept))[by_item.values]
        for row in range(B.shape[1]):
            total[:, 1 + row] -= (by_item.sum(B[:, row], weights) * design).sum(dim=1)
        return total

    return Sensitive(users.sum(term), l2=cap)


def item_power_step(users: Executor, cells: Callable[[Any], Tensor], basis: Tensor) -> Sensitive:
    """Σ x zᵀ for x as in `item_gram`, and z = Qᵀx scaled to length 1 at most."""

    def term(block: Observed) -> Tensor:
        clipped = _clip_users(block, cells(block))
        by_item = replace(block, values=clipped).transposed()
        return by_item.sum(clip_rows(normalized(block.sum(basis, clipped), 1.0), 1.0), by_item.values)

    return Sensitive(users.sum(term), l2=1)


def item_gram(users: Executor, cells: Callable[[Any], Tensor]) -> Sensitive:
    """Σ xxᵀ, where x holds the user's `cells` at their items, clipped to length 1. A term has norm ‖x‖²."""

    def term(block: Observed) -> Tensor:
        clipped = _clip_users(block, cells(block))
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


def _clip_users(block: Observed, cells: Tensor) -> Tensor:
    """Scale all of each user's cells, which run along the last axis, to a joint length of at most 1."""
    squares = block.totals(cells.square().sum(dim=0) if cells.ndim > 1 else cells.square())
    return cells * block.of_rows(clip_factors(squares.sqrt(), 1.0))


def _clip_rated(block: Observed, vectors: Tensor, cap: float) -> Tensor:
    return clip_rows(vectors, cap).where(block.counts[:, None] > 0, 0)
