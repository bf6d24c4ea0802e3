"""Recommend from events without privacy: a filter on the leading singular vectors of the weighted events."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from npm_toolkit.conventions import LIST_LENGTH
from npm_toolkit.data.checks import check_count
from npm_toolkit.data.devices import Device, require_memory, resolve_device
from npm_toolkit.data.randomness import Seed, public_rng
from npm_toolkit.data.ratings.observed import Observed
from npm_toolkit.linalg.eigen import singular_step
from npm_toolkit.linalg.loop import Tracer
from npm_toolkit.progress import track
from npm_toolkit.reading.event_log import read_log
from npm_toolkit.recommend.half_step import BandedObserved
from npm_toolkit.recommend.ranking_model import RankingModel, damped, with_users
from npm_toolkit.recommend.ranking_state import RankingFit
from npm_toolkit.tensors import to_numpy, without_autocast
from npm_toolkit.types import Columns, RatingData

# An item weighs its count to this power, or the leading vectors would be little more than popular items.
_WEIGHT_EXPONENT = -0.4
# Ranks are tried in steps of √2, in blocks that widen while the best rank is the block's last.
_BLOCKS = (32, 192, 640)
# The weakest vectors of a block converge last, so a block is wider than the rank by this fraction.
_SPARE = 0.15
# The degrees of the Chebyshev filters that refine a block. The first is lower, as its cutoff is a guess.
_DEGREES = (2, 3)
# A rank is scored on the lists of this many users, with one in five of their items held out.
_TEST_USERS = 2500
_HOLD_OUT_EVERY = 5
# The test lists are drawn from this many items with the longest factors. Others would rarely be listed.
_TEST_ITEMS = 8192
# The most popular item's bias. It only breaks ties, and orders the items for a user without events.
_TIE_BREAK = 1e-4


def recommender(
    events: RatingData,
    *,
    columns: Columns = None,
    min_rating: float | None = None,
    rank: int | None = None,
    seed: Seed = None,
    device: Device = None,
    progress: bool = False,
) -> RankingModel:
    """Fit a model that ranks items by what users with like histories chose. It is not private.

    Parameters
    ----------
    events : tuple, DataFrame or sparse matrix
        ``(users, items)``, ``(users, items, counts)``, a frame with those columns, or a matrix with a row for
        each user. The counts of a pair add up, and c events weigh √log₂(1 + c). A count of 0 is no event.
    columns : (user, item) or (user, item, count), optional
        A data frame's columns for these roles. By default they are found by name.
    min_rating : float, optional
        The values are ratings, and those from this one up are events.
    rank : int, optional
        The number of factors. By default it is chosen on held-out events.
    seed, device, progress
        Repeats a fit; ``"cpu"`` or ``"cuda"``; whether to show a progress bar.

    Returns
    -------
    RankingModel
        It knows every user and item in `events`.

    References
    ----------
    P. Cremonesi, Y. Koren and R. Turrin, "Performance of recommender algorithms on top-N recommendation
    tasks", RecSys 2010. This is their PureSVD, with weights on the items and a soft cut of the spectrum.

    Examples
    --------
    >>> import npm_toolkit as nt
    >>> users, items = ["ann", "ann", "bo", "bo", "cy", "di"], ["tea", "cup", "tea", "cup", "tea", "axe"]
    >>> nt.recommender((users, items), seed=0).recommend("cy", 1)
    array(['cup'], dtype=object)
    """
    device = resolve_device(device, events)
    rng = public_rng(seed)
    log = read_log(events, columns, min_rating)
    read = log.pairs
    if not len(read):
        which = f" from min_rating={min_rating:g} up" if min_rating else ""
        raise ValueError(f"There are no events{which}.")
    observed = BandedObserved.by_user(read, damped(read.values), device)
    counts = torch.from_numpy(np.bincount(read.items)).to(device, torch.float32)
    weights = (counts + 1) ** _WEIGHT_EXPONENT
    popularity = _TIE_BREAK * counts / counts.max()
    values = weights.new_zeros(0)
    vectors = weights.new_zeros(len(weights), 0)
    tracer = Tracer()
    if rank is None:
        rank, values, vectors = _chosen_rank(observed, weights, rng, tracer, progress)
    check_count("rank", rank, 0, len(weights), "the number of items")
    # A random start takes two rounds, and the block that chose the rank has had one.
    for _ in range(1 if len(values) else 2):
        values, vectors = _leading(observed, weights, values, vectors, rank, rng, tracer)
    factors = vectors[:, :rank] * _filter(values, rank).sqrt() / weights[:, None]
    arrays = to_numpy(factors), to_numpy(weights), to_numpy(popularity)
    fit = RankingFit("spectral", read.item_ids, *arrays, tracer.trace, uses_counts=True)
    return RankingModel(fit, with_users(fit, fit.no_users(), log))


@without_autocast()
def _chosen_rank(
    observed: Observed, weights: Tensor, rng: np.random.Generator, tracer: Tracer, progress: bool
) -> tuple[int, Tensor, Tensor]:
    """Hold out some users' items. Return the rank that finds them best, and the eigenpairs so far."""
    tested = torch.from_numpy(np.sort(rng.permutation(observed.n_rows)[:_TEST_USERS])).to(weights.device)
    is_tested = torch.zeros_like(observed.counts).index_copy_(0, tested, observed.counts[tested]) > 1
    is_held = ((observed.places + observed.rows) % _HOLD_OUT_EVERY == 0) & observed.of_rows(is_tested)
    rest = observed.take(~is_held)
    seen = rest.of_some_rows(tested)
    held = observed.take(is_held).of_some_rows(tested)
    most = max(min(observed.n_rows, observed.n_columns) - 1, 1)
    values = weights.new_zeros(0)
    vectors = weights.new_zeros(len(weights), 0)
    best = 1
    for block in track(_BLOCKS, len(_BLOCKS), "Choosing the rank", progress):
        last = min(block, most)
        steps = range(1 + int(2 * math.log2(last / best)))
        ranks = sorted({best, *(round(last * 2 ** (-step / 2)) for step in steps)})
        values, vectors = _leading(rest, weights, values, vectors, last, rng, tracer)
        users = seen.sum(vectors, seen.unit_weights(weights, seen.values))
        best = max(ranks, key=_scorer(seen, held, users, vectors / weights[:, None], values, last))
        # The first block is cheap, and its ranks are too close together to trust a narrow win.
        if block >= most or best < last / (2 if block == _BLOCKS[0] else 1):
            break
    return best, values, vectors


def _scorer(
    seen: Observed, held: Observed, users: Tensor, items: Tensor, values: Tensor, most: int
) -> Callable[[int], float]:
    """Return the function from a rank, up to `most`, to the users' total NDCG on their `held` items."""
    listed = (items[:, :most].square() @ _filter(values, most)).topk(min(_TEST_ITEMS, len(items))).indices
    items = items[listed]
    is_seen, is_hit = (
        torch.from_numpy(part.to_scipy()[:, to_numpy(listed)].astype(bool).toarray()).to(items.device)
        for part in (seen, held)
    )
    length = min(LIST_LENGTH, len(items))
    discounts = 1 / torch.arange(2, length + 2, device=items.device, dtype=items.dtype).log2()
    ideals = discounts.cumsum(dim=0)[held.counts.clamp(1, length).long() - 1]

    def ndcg(rank: int) -> float:
        scores = users[:, :rank] * _filter(values, rank) @ items[:, :rank].T
        top = scores.masked_fill_(is_seen, -torch.inf).topk(length).indices
        return float((is_hit.gather(1, top).to(items.dtype) @ discounts / ideals).sum())

    return ndcg


@without_autocast()
def _leading(
    observed: Observed,
    weights: Tensor,
    values: Tensor,
    vectors: Tensor,
    rank: int,
    rng: np.random.Generator,
    tracer: Tracer,
) -> tuple[Tensor, Tensor]:
    """Refine the leading eigenpairs of XᵀX, with random vectors added as far as `rank` needs them.

    Each row of X is a user's weights, scaled to length 1.
    """
    m = len(vectors)
    width = min(rank + max(4, int(_SPARE * rank)), m)
    what = f"A recommender of rank {rank} for {m:,} items"
    require_memory(4 * width * (6 * m + 2 * observed.n_rows), what, "Pass a lower rank.", vectors.device)
    if width <= len(values):
        vectors = vectors[:, :width]
        cutoff = float(values[width - 1])
    else:
        fresh = vectors.new_tensor(rng.standard_normal((m, width - len(values)), dtype=np.float32))
        vectors = torch.cat([vectors, fresh.addmm_(vectors, vectors.T @ fresh, alpha=-1)], dim=1)
        del fresh
        # The eigenvalues add up to the number of rows, so this is the mean of those not yet found.
        cutoff = (observed.n_rows - float(values.sum())) / (m - len(values))
    by_user = replace(observed, values=observed.unit_weights(weights, observed.values))
    times, transposed_times = (
        partial(side.sum, weights=side.values) for side in (by_user, by_user.transposed())
    )
    for degree in _DEGREES:
        values, vectors = singular_step(times, transposed_times, vectors, cutoff, degree)
        cutoff = float(values[-1])
        # Tracing all vectors would take as long as finding them.
        tracer.note("power", vectors[:, : _BLOCKS[0]])
    return values, vectors


def _filter(values: Tensor, rank: int) -> Tensor:
    """Weigh each direction by how far it stands above the first one that is left out."""
    floor = values[rank].clamp(min=0) if rank < len(values) else 0
    return (1 - floor / values[:rank].clamp(min=1e-12)).clamp(0, 1)
