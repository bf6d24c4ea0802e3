"""Average away the noise of released products with different multipliers. This is post-processing."""

from typing import NamedTuple

import torch
from torch import Tensor

from npm_toolkit.linalg.subspaces import tall_product, triangle_of
from npm_toolkit.privacy.receipt import Noisy
from npm_toolkit.tensors import without_autocast

# A product with less than this part of the weight it started with no longer matters.
_FORGOTTEN = 0.01
# `times` divides by no smaller cosine, which would mostly magnify noise.
_LEAST_DIVISOR = 0.5


class _Term(NamedTuple):
    """Qᵀ, Yᵀ over the standard deviation `scale` of its noise, and the `weight` that age has left it."""

    multiplier: Tensor
    product: Tensor
    scale: float
    weight: float = 1.0


class Pool:
    """The released products Yₛ = A·Qₛ + noise, each weighted by its precision and by its age."""

    def __init__(self) -> None:
        self._terms: list[_Term] = []

    def add(self, multiplier: Tensor, product: Noisy, memory: float = 1.0) -> None:
        """Add a product, and scale the weight of earlier ones by `memory`."""
        aged = (term._replace(weight=term.weight * memory) for term in self._terms)
        self._terms = [term for term in aged if term.weight > _FORGOTTEN]
        # The pool is most of a run's memory, so it is float32 while half of those digits reach the noise.
        standardized = product.value.T / product.scale
        if max(map(abs, standardized.aminmax())) < torch.finfo(torch.float32).eps ** -0.5:
            standardized = standardized.float()
        self._terms.append(_Term(multiplier.T.float().contiguous(), standardized.contiguous(), product.scale))

    def image(self, basis: Tensor) -> tuple[Tensor, Tensor]:
        """Estimate A·W, and each column's noise variance, for an orthonormal W near `basis`.

        The columns are turned to the singular vectors of the estimate, largest first.
        """
        probe, image, spread = self._sums(basis)
        transform = torch.linalg.pinv(triangle_of(probe))
        transform = transform @ torch.linalg.svd(triangle_of(image) @ transform).Vh.T
        return tall_product(image, transform), self._variances(spread @ transform)

    def pair(self, basis: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the W of `image` and then its results, with the columns in the order of `basis`."""
        probe, image, spread = self._sums(basis)
        transform = torch.linalg.pinv(triangle_of(probe))
        return probe @ transform, image @ transform, self._variances(spread @ transform)

    def times(self, block: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Estimate A·block at its own scale, which `image` does not keep.

        A is taken to act within the span of the block. So where W is at an angle to that, A·W is divided by
        the cosine. Also returns the covariance of a row's noise, and the length of each guessed part.
        """
        probe, image, spread = self._sums(block)
        transform = torch.linalg.pinv(triangle_of(probe))
        triangle = triangle_of(block)
        u, cosines, vh = torch.linalg.svd(transform.T @ (probe.T @ block) @ torch.linalg.pinv(triangle))
        gains = 1 / cosines.clamp(_LEAST_DIVISOR, 1)
        added = triangle_of(image) @ transform @ (u * (gains - cosines)) @ vh @ triangle
        transform = transform @ (u * gains) @ vh @ triangle
        spread = spread @ transform
        return tall_product(image, transform), spread.T @ spread, added.norm(dim=0)

    def _variances(self, spread: Tensor) -> Tensor:
        return spread.square().sum(dim=0).clamp(min=1e-12 * self._terms[-1].scale ** 2)

    @without_autocast()
    def _sums(self, basis: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return W = ΣQₛQₛᵀX, then ΣYₛQₛᵀX, which is A·W plus noise, and a root of its rows' covariance."""
        latest = self._terms[-1]
        transposed = basis.T.float()
        probe = torch.zeros_like(latest.multiplier)
        widest = max((term.product for term in self._terms), key=Tensor.element_size)
        image = torch.zeros_like(widest)
        spread = []
        for multiplier, product, scale, weight in self._terms:
            overlap = transposed @ multiplier.T * (weight * (latest.scale / scale) ** 2)
            probe.addmm_(overlap, multiplier)
            spread.append(overlap.double() * (scale / latest.scale))
            image.addmm_(spread[-1].to(image), product.to(image))
        return probe.T.double(), image.T.double().mul_(latest.scale), torch.cat(spread, 1).T * latest.scale
