"""Recommend from events without privacy: a filter on the leading singular vectors of the weighted events."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from npm_toolkit.data.checks import check_count
from npm_toolkit.data.devices import Device, require_memory, resolve_device
from npm_toolkit.data.randomness import Seed, public_rng
from npm_toolkit.data.ratings.observed import Observed
from npm_toolkit.linalg.eigen import singular_step
from npm_toolkit.linalg.loop import Tracer
from npm_toolkit.privacy.ndcg import held_out, ndcg
from npm_toolkit.progress import track
from npm_toolkit.reading.event_log import read_log
from npm_toolkit.recommend.half_step import BandedObserved
from npm_toolkit.recommend.ranking_model import RankingModel, damped
from npm_toolkit.recommend.ranking_state import RankingFit
from npm_toolkit.tensors import to_numpy, without_autocast
from npm_toolkit.types import Columns, RatingData

# An item weighs its count to this power, or the leading vectors would be little more than popular items.
_WEIGHT_EXPONENT = -0.4
# Ranks are tried in steps of about √2, in blocks that widen while the best rank is the block's last.
_RANKS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 640)
_BLOCKS = (32, 192, 640)
# The weakest directions of a block converge last, so it has this fraction more than is used.
_SPARE = 0.15
# The degree of each step's filter, for a block with new columns. The first knows little of the spectrum.
_DEGREES = (2, 3)
# Likewise for the further steps on all events. A higher degree would magnify what the held-out ones change.
_LAST_DEGREES = (2, 2)
# The trace follows this many leading vectors. Following all would take as long as finding them.
_TRACED = 32
# While the rank is chosen, lists are drawn from this many items for each factor.
_ITEMS_PER_FACTOR = 16
# They are drawn from no fewer than this, so a small catalogue is used whole.
_FEWEST_ITEMS = 4096
# Users enough to tell two neighbouring ranks apart.
_TEST_USERS = 2500
# Popularity, at this size, only breaks ties. So it is all that a user without events gets.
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
        rank, values, vectors = _chosen_rank(observed, weights, popularity, rng, tracer, progress)
    check_count("rank", rank, 0, len(weights), "the number of items")
    degrees = _LAST_DEGREES if len(values) else _DEGREES + _LAST_DEGREES
    values, vectors = _leading(
        observed, weights, *_widened(values, vectors, rank, observed, rng), degrees, tracer
    )
    factors = vectors[:, :rank] * _filter(values, rank)[:rank].sqrt() / weights[:, None]
    arrays = to_numpy(factors), to_numpy(weights), to_numpy(popularity)
    fit = RankingFit("spectral", read.item_ids, *arrays, tracer.trace, uses_counts=True)
    return RankingModel(fit).with_users(log)


@without_autocast()
def _chosen_rank(
    observed: Observed,
    weights: Tensor,
    popularity: Tensor,
    rng: np.random.Generator,
    tracer: Tracer,
    progress: bool,
) -> tuple[int, Tensor, Tensor]:
    """Hold out a fifth of some users' items. Return the rank that finds them best, and the pairs so far."""
    tested = torch.from_numpy(np.sort(rng.permutation(observed.n_rows)[:_TEST_USERS])).to(weights.device)
    is_tested = torch.zeros_like(observed.counts).index_fill_(0, tested, 1) > 0
    is_held = held_out(observed) & observed.of_rows(is_tested)
    rest = observed.take(~is_held)
    seen = rest.of_some_rows(tested)
    held = observed.take(is_held).of_some_rows(tested)
    most = max(min(observed.n_rows, observed.n_columns) - 1, 1)
    values = weights.new_zeros(0)
    vectors = weights.new_zeros(len(weights), 0)
    best = 1
    for block in track(_BLOCKS, len(_BLOCKS), "Choosing the rank", progress):
        least = max(best, block // 6) if best > 1 else 1
        ranks = [rank for rank in _RANKS if least <= rank <= min(block, most)] or [best]
        values, vectors = _leading(
            rest, weights, *_widened(values, vectors, ranks[-1], observed, rng), _DEGREES, tracer
        )
        strengths = torch.stack([_filter(values, rank) for rank in ranks])
        users = seen.sum(vectors, _unit_rows(seen, weights))
        scores = _mean_ndcg(seen, held, users, vectors / weights[:, None], strengths, popularity)
        best = ranks[int(scores.argmax())]
        # The first block is cheap, and its ranks are too close together to trust a narrow win.
        if block >= most or best < ranks[-1] / (2 if block == _BLOCKS[0] else 1):
            break
    return best, values, vectors


def _mean_ndcg(
    seen: Observed, held: Observed, users: Tensor, items: Tensor, strengths: Tensor, popularity: Tensor
) -> Tensor:
    """Score each row of `strengths`, on the items with the longest factors. A list holds few others."""
    count = min(max(_ITEMS_PER_FACTOR * items.shape[1], _FEWEST_ITEMS), len(items))
    listed = (items.square() @ strengths[-1]).topk(count).indices
    # All other items become one more, which is never recommended.
    places = seen.columns.new_full((len(items),), count)
    places[listed] = torch.arange(count, dtype=places.dtype, device=places.device)
    seen, held = (
        replace(part, columns=part.of_columns(places), n_columns=count + 1) for part in (seen, held)
    )
    items = torch.nn.functional.pad(items[listed], (0, 0, 0, 1))
    biases = torch.nn.functional.pad(popularity[listed], (0, 1), value=-torch.inf).expand(len(strengths), -1)
    return ndcg(seen, held, users, items, strengths, biases).mean(dim=0)


@without_autocast()
def _widened(
    values: Tensor, vectors: Tensor, rank: int, observed: Observed, rng: np.random.Generator
) -> tuple[Tensor, float]:
    """Return as many vectors as this rank needs, filled up at random, and their least Rayleigh quotient."""
    m = len(vectors)
    width = min(rank + max(4, int(_SPARE * rank)), m)
    what = f"A recommender of rank {rank} for {m:,} items"
    require_memory(4 * width * (6 * m + 2 * observed.n_rows), what, "Pass a lower rank.", vectors.device)
    if width <= len(values):
        return vectors[:, :width], float(values[width - 1])
    fresh = torch.from_numpy(rng.standard_normal((m, width - len(values)), dtype=np.float32)).to(
        vectors.device
    )
    fresh.addmm_(vectors, vectors.T @ fresh, alpha=-1)
    # Each row has length 1, so the eigenvalues add up to the number of rows.
    mean_of_rest = (observed.n_rows - float(values.sum())) / (m - len(values))
    return torch.cat([vectors, fresh], dim=1), mean_of_rest


@without_autocast()
def _leading(
    observed: Observed,
    weights: Tensor,
    vectors: Tensor,
    cutoff: float,
    degrees: tuple[int, ...],
    tracer: Tracer,
) -> tuple[Tensor, Tensor]:
    """Find the leading eigenpairs of XᵀX, where each row of X is a user's weights, scaled to length 1."""
    by_user = replace(observed, values=_unit_rows(observed, weights))
    times, transposed_times = (
        partial(side.sum, weights=side.values) for side in (by_user, by_user.transposed())
    )
    for degree in degrees:
        values, vectors = singular_step(times, transposed_times, vectors, cutoff, degree)
        cutoff = float(values[-1])
        tracer.note("power", vectors[:, :_TRACED])
    return values, vectors


def _unit_rows(observed: Observed, weights: Tensor) -> Tensor:
    """Return each cell times its item's weight, scaled so that a user's row has length 1."""
    cells = observed.values * observed.of_columns(weights)
    return cells / observed.of_rows(observed.norms(cells).clamp(min=1e-12))


def _filter(values: Tensor, rank: int) -> Tensor:
    """Weigh each direction by how far it stands above the first one that is left out."""
    floor = values[rank].clamp(min=0) if rank < len(values) else 0
    strengths = (1 - floor / values.clamp(min=1e-12)).clamp(0, 1)
    strengths[rank:] = 0
    return strengths
