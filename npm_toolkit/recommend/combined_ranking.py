"""Pool private ranking models into one. This is post-processing."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from npm_toolkit.data.ratings.ids import Ids
from npm_toolkit.recommend.popularity import ItemCounts
from npm_toolkit.recommend.ranking_state import RankingFit
from npm_toolkit.storage.public_receipt import Receipt

# A direction with less than this part of the strongest one's weight is dropped: few releases agree on it.
_LEAST_STRENGTH = 0.1


def pooled_fit(
    fits: Sequence[RankingFit], counts: Sequence[ItemCounts], receipt: Receipt, same_people: bool
) -> RankingFit:
    """Pool the fits' released `counts`, and average their filters. The catalogue is the union of theirs."""
    texts = fits[0].item_ids.text.append([fit.item_ids.text for fit in fits[1:]])
    item_ids = Ids(texts.unique().sort_values(), all(fit.item_ids.integer for fit in fits))
    places = [item_ids.find(fit.item_ids) for fit in fits]
    pooled = _pooled_counts(counts, np.concatenate(places), same_people)
    # A release weighs as much as its squared signal-to-noise ratio, so a larger budget or crowd counts more.
    shares = np.array(
        [
            np.square(each.shrunk / each.noise).sum() if fit.method == "spectral" else 0
            for fit, each in zip(fits, counts, strict=True)
        ]
    )
    sources = tuple(source for fit in fits for source in fit.sources)
    popular = replace(RankingFit.of_popularity(item_ids, pooled, sources), receipt=receipt)
    if not shares.any():
        return popular
    averaged = _averaged(fits, places, shares / shares.sum(), pooled.shrunk)
    factors, weights, biases = (array.astype(np.float32) for array in averaged)
    return replace(popular, method="spectral", factors=factors, weights=weights, biases=biases)


def _pooled_counts(counts: Sequence[ItemCounts], places: np.ndarray, same_people: bool) -> ItemCounts:
    """Average the same people's counts by their precision, and add up those of different people."""
    values = np.concatenate([each.values for each in counts], dtype=np.float64)
    variances = np.concatenate([each.noise for each in counts], dtype=np.float64) ** 2
    parts = 1 / variances / np.bincount(places, 1 / variances)[places] if same_people else 1
    noise = np.sqrt(np.bincount(places, parts**2 * variances))
    return ItemCounts(np.bincount(places, parts * values).astype(np.float32), noise.astype(np.float32))


def _averaged(
    fits: Sequence[RankingFit], places: Sequence[np.ndarray], shares: np.ndarray, popularity: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the factors, weights and biases of the mean of the filters VVᵀ, where V = weights × factors."""
    weights = np.zeros(len(popularity))
    coverage = np.zeros(len(popularity))
    for fit, at, share in zip(fits, places, shares, strict=True):
        weights[at] += share * fit.weights
        coverage[at] += share * (fit.weights > 0)
    kept = np.flatnonzero(coverage)
    weights[kept] /= coverage[kept]

    blocks = []
    bias_norm = 0.0
    for fit, at, share in zip(fits, places, shares, strict=True):
        block = np.zeros((len(popularity), fit.factors.shape[1]), np.float32)
        block[at] = np.sqrt(share) * fit.factors * fit.weights[:, None]
        blocks.append(block[kept])
        bias_norm += share * np.linalg.norm(fit.biases * fit.weights)
    # Dividing by √coverage averages each item over only the releases that gave it factors.
    vectors, values, _ = np.linalg.svd(np.hstack(blocks) / np.sqrt(coverage[kept, None]), full_matrices=False)
    rank = np.count_nonzero(values**2 > _LEAST_STRENGTH * values[0] ** 2)
    factors = np.zeros((len(popularity), rank))
    factors[kept] = vectors[:, :rank] * values[:rank] / weights[kept, None]
    return factors, weights, popularity * bias_norm / (np.linalg.norm(popularity * weights) or 1)
