"""The handle for `User` on ratings, and the term that each user adds to its queries.

A user is solved from their own ratings and a `PublicModel`. An error is a rating less its prediction.

A block holds many users. Each operation here goes cell by cell, gathers from a public table, or adds up or
solves within one user's row, so nothing passes between users.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from npm_toolkit.data.ratings.observed import Observed
from npm_toolkit.privacy import user_sums
from npm_toolkit.privacy.clipping import normalized, unit_factors
from npm_toolkit.privacy.receipt import Noisy
from npm_toolkit.privacy.users import ProtectedUsers


@dataclass(frozen=True, eq=False)
class PublicModel:
    """A rating model that is made of released values.

    `items` has a row [bias, factors] for each item, and `item_variances` the sampling variance of each entry.
    A user's features are 1 and the direction of their items' summed `patterns`. Their [bias, factors] have a
    Gaussian prior with the mean ``features @ prior_weights`` and the variances `prior_variances`.
    `noise` is the variance of a rating about its prediction.
    """

    items: Tensor
    item_variances: Tensor
    patterns: Tensor
    prior_weights: Tensor
    prior_variances: Tensor
    noise: float

    @property
    def design(self) -> Tensor:
        """The rows [1, factors], which a user's [bias, factors] multiply."""
        return pad(self.items[:, 1:], (1, 0), value=1.0)


class ProtectedRatings(ProtectedUsers):
    """Users, with the queries that read the values of their ratings too."""

    def rescaled(
        self, offset: float, unit: float, limits: tuple[float, float] = (-math.inf, math.inf)
    ) -> Self:
        """Return a view in which each value v becomes (clamp(v, `limits`) − `offset`) / `unit`."""

        def rescale(block: Observed) -> Observed:
            return replace(block, values=(block.values.clamp(*limits) - offset) / unit)

        return self._view(_blocks=self._blocks.map(rescale))

    def mean_ratings(self, cap: float, share: float) -> Noisy:
        """Σ of each user's mean value, clipped to ±`cap`."""
        query = user_sums.user_vectors(self._blocks, lambda block: block.means(block.values), cap)
        return self._budget.release(query, share, "mean rating")

    def spreads(self, mean: float, cap: float, share: float) -> Noisy:
        """Σ of each user's root-mean-square distance from `mean`, less 1, clipped to ±`cap`."""
        query = user_sums.user_vectors(
            self._blocks, lambda block: block.means((block.values - mean).square()).sqrt() - 1, cap
        )
        return self._budget.release(query, share, "rating spread")

    def solved(self, model: PublicModel) -> Self:
        """Return a view that keeps each user's posterior, which the queries below read."""
        size = self._per_item(model.items, None).shape[1]
        self._per_item(model.item_variances, size)
        self._public(model.prior_weights, 1 + self._per_item(model.patterns, None).shape[1], size)
        self._public(model.prior_variances.log() + math.log(model.noise), size)
        return self._view(_blocks=self._by_item.map(partial(_Solved.of, model)))

    def variance_changes(self, cap: float, share: float) -> Noisy:
        """Σ of each user's EM estimates of the prior variances and the noise, as relative changes.

        A user's vector of these is clipped to length `cap`.
        """
        query = user_sums.user_vectors(self._by_item, _variance_changes, cap)
        return self._budget.release(query, share, "variances")

    def user_moments(self, scales: Tensor, share: float) -> Noisy:
        """Σ zzᵀ, where z is `scales` times a user's [features, posterior mean less prior mean]."""
        self._public(scales, None)
        query = user_sums.user_gram(
            self._by_item, lambda block: torch.cat([block.features, block.deviations], dim=1) * scales
        )
        return self._budget.release(query, share, "users' moments")

    def item_gradients(self, item_weights: Tensor, scales: Tensor, cap: float, share: float) -> Noisy:
        """For each item, Σ weight × E[error × (1, the user's factors)] × `scales`. A user clips at `cap`."""
        parts = partial(_gradient_parts, self._per_item(item_weights), self._public(scales, None))
        name = "item factors" if len(scales) > 1 else "item biases"
        return self._budget.release(user_sums.item_gradients(self._by_item, parts, cap), share, name)

    def error_gram(self, item_weights: Tensor, share: float) -> Noisy:
        """Σ xxᵀ, where x holds a user's weighted errors, scaled to length 1."""
        cells = partial(_unit_errors, self._per_item(item_weights))
        return self._budget.release(user_sums.item_gram(self._by_item, cells), share, "item-item residuals")


@dataclass(frozen=True, eq=False)
class _Solved(Observed):
    """A block with each user's features and posterior over [bias, factors], and each rating's error."""

    model: PublicModel
    features: Tensor
    users: Tensor
    variances: Tensor
    errors: Tensor

    @classmethod
    def of(cls, model: PublicModel, block: Observed) -> Self:
        patterns = normalized(block.sum(model.patterns), model.patterns.norm(dim=1).max())
        features = pad(patterns, (1, 0), value=1.0)
        covariances = _covariances(model, block)
        targets = block.values - block.of_columns(model.items[:, 0])
        right = block.sum(model.design, targets) / model.noise
        right += features @ model.prior_weights / model.prior_variances
        users = (covariances @ right[:, :, None])[:, :, 0]
        errors = targets - block.products(users, model.design)
        cells = block.offsets, block.columns, block.values, block.n_columns
        return cls(*cells, model, features, users, covariances.diagonal(dim1=1, dim2=2).clone(), errors)

    @property
    def design(self) -> Tensor:
        """Each user's [1, factors]."""
        return pad(self.users[:, 1:], (1, 0), value=1.0)

    @property
    def deviations(self) -> Tensor:
        return self.users - self.features @ self.model.prior_weights


def _covariances(model: PublicModel, block: Observed) -> Tensor:
    """Return each user's posterior covariance. Keeping all would take too much memory."""
    gram = block.grams(model.design)
    # Without the items' variances, an item that one user rated would only confirm that user's factors.
    uncertainty = pad(block.sum(model.item_variances[:, 1:]), (1, 0))
    gram.diagonal(dim1=1, dim2=2).add_(model.noise / model.prior_variances + uncertainty)
    return torch.linalg.inv(gram).mul_(model.noise)


def _variance_changes(block: _Solved) -> Tensor:
    model = block.model
    unresolved = block.variances / model.prior_variances
    priors = block.deviations.square() / model.prior_variances + unresolved
    # The expected squared error: that of the means, and what the items' and the user's uncertainty add.
    squares = block.totals(block.errors.square())
    squares += (block.sum(model.item_variances) * block.design.square()).sum(dim=1)
    noise = (squares / model.noise + (1 - unresolved).sum(dim=1)) / block.counts.clamp(min=1)
    return torch.column_stack([priors, noise]) - 1


def _gradient_parts(item_weights: Tensor, scales: Tensor, block: _Solved) -> user_sums.Gradient:
    """With the posterior mean u and covariance C, E[error × u] is error × u − C × the item's design row."""
    weights = block.unit_weights(item_weights)
    corrections = _covariances(block.model, block)[:, 1:] * scales[1:, None]
    return user_sums.Gradient(weights, block.errors, block.design * scales, corrections, block.model.design)


def _unit_errors(item_weights: Tensor, block: _Solved) -> Tensor:
    cells = block.unit_weights(item_weights) * block.errors
    return cells * block.of_rows(unit_factors(block.norms(cells), 1.0))
