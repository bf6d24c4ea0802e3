"""The choice of a mechanism for `Edge`: randomized response, power steps, or the hubs split between them."""

import warnings
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from npm_toolkit.data.devices import require_memory, total_bytes
from npm_toolkit.linalg.shrinkage import shrink_rows
from npm_toolkit.privacy.edges import ProtectedEdges
from npm_toolkit.privacy.receipt import Noisy
from npm_toolkit.svd import by_entry, by_hubs, by_response
from npm_toolkit.svd.solution import Request, Solution

RESPONSE = "randomized-response"
_BYTES_PER_FLIP = 40
_NO_RESERVE = "the ledger's pure reserve (pure_epsilon) cannot hold it"


@dataclass(frozen=True)
class EdgeSettings:
    # Each product reads every flip, so more than this would take minutes.
    most_flips: int = 50_000_000
    # The power steps together err by about this part of one step's noise variance.
    pooled_part: float = 0.85
    # The degrees' part of ε. Hubs stand far above the noise, so they need little.
    degrees_part: float = 0.03
    # No hub is sought above this chance of a flip (ε just under 2), where few would stand out.
    most_chance: float = 0.13
    # A hub has at least this many edges for each flip in its row.
    edges_per_flip: float = 0.5
    # The power steps serve a node of up to this many median degrees better than its flips would.
    ordinary_degree: float = 1.25


SETTINGS = EdgeSettings()


def prefers_response(edges: ProtectedEdges, k: float, degrees: np.ndarray | None = None) -> bool:
    """Say whether randomized response can run, and has a smaller expected error than power steps.

    Each error is the squared length of the noise in A·v, for a unit vector v. That of randomized response
    grows with the nodes, and that of a power step with the columns. Released `degrees` add the error of
    splitting off their hubs: the part of the leading eigenvalue, Σd² / Σd, that the hubs' flips blur.
    """
    spent = 0.0 if degrees is None else SETTINGS.degrees_part
    chance = edges.flip_chance(spent)
    response_error = edges.n_rows * by_response.pair_variance(chance)
    # An edge moves two rows of a product. Laplace noise follows their summed entries, and pools poorly.
    sensitivity = 4 * (k + 1) if edges.pure else (2 * k) ** 0.5
    power_error = SETTINGS.pooled_part * edges.noise_scale(sensitivity, 1 / by_entry.products(edges)) ** 2
    if degrees is not None:
        flips = chance * edges.n_rows
        hubs = degrees[_are_hubs(degrees, chance)]
        power_error += (np.sum(hubs**2 * flips / (hubs + flips)) / degrees.sum()) ** 2
    better = _fits(edges, spent) and response_error < power_error
    if better and degrees is None and not edges.can_respond:
        _note_no_reserve(edges, "Randomized response")
        return False
    return bool(better)


def choose(method: str, edges: ProtectedEdges, request: Request) -> str:
    """Check that a method can run. Replace "auto" by one, unless the released degrees are to decide."""
    if method == "auto":
        splits = _split_suits(edges, request)
        if (edges.can_respond or not splits) and prefers_response(edges, request.k):
            method = RESPONSE
        elif not (splits and edges.can_split(SETTINGS.degrees_part) and _fits(edges, SETTINGS.degrees_part)):
            method = "power"
    if method != "power":
        check_response(edges, request.k, 0.0 if method == RESPONSE else SETTINGS.degrees_part)
    return method


def power(edges: ProtectedEdges, request: Request) -> Solution:
    """Run noisy power steps, with the hubs split off where ε and the ledger allow it.

    Under "auto", the degrees may yet show that all pairs had better be flipped.
    """
    part = SETTINGS.degrees_part
    splits = _split_suits(edges, request)
    if not (splits and edges.can_split(part)):
        if splits and not edges.can_respond:
            _note_no_reserve(edges, "Splitting off the hubs")
        return by_entry.power(edges, request)
    edges.prepare(by_hubs.width(request.k, edges.n_rows))
    degrees = denoised_degrees(edges.degrees(part)).numpy()
    if request.method == "auto" and prefers_response(edges, request.k, degrees):
        edges.note("The degrees showed many hubs, so all pairs were flipped, with all that the degrees left.")
        return replace(by_response.decompose(edges, request, part), method=RESPONSE)
    chance = edges.flip_chance(part)
    n_hubs = int(_are_hubs(degrees, chance).sum())
    return replace(by_hubs.split_power(edges, request, degrees, n_hubs, chance), method="power")


def denoised_degrees(degrees: Noisy) -> Tensor:
    """Shrink released degrees toward their mean, as far as their spread is noise. All come out positive."""
    mean = degrees.value.mean().clamp(min=1)
    spread = shrink_rows((degrees.value - mean).reshape(-1, 1), mean.new_tensor([degrees.scale**2])).block
    return (mean + spread.view_as(degrees.value)).clamp(min=mean / 4)


def check_response(edges: ProtectedEdges, k: int, spent: float = 0.0) -> None:
    """Raise an error if the ledger or the memory cannot hold a randomized response."""
    if not edges.can_respond:
        raise ValueError(f'Randomized response is a pure release, and {_NO_RESERVE}. Use method="power".')
    flips = _n_flips(edges, spent)
    need = _BYTES_PER_FLIP * flips
    require_memory(need, f"Flipping {flips:,.0f} pairs", 'Use method="power".', edges.device)
    edges.prepare(by_response.width(k, edges.n_rows), copies=12, other_bytes=need)


def _are_hubs(degrees: np.ndarray, chance: float) -> np.ndarray:
    flips = chance * len(degrees)
    return degrees > max(SETTINGS.edges_per_flip * flips, SETTINGS.ordinary_degree * np.median(degrees))


def _split_suits(edges: ProtectedEdges, request: Request) -> bool:
    return request.refine and edges.flip_chance(SETTINGS.degrees_part) < SETTINGS.most_chance


def _fits(edges: ProtectedEdges, spent: float) -> bool:
    """Say whether all pairs can be flipped. Free memory depends on the data, so this goes by the total."""
    room = total_bytes(edges.device) / (3 * _BYTES_PER_FLIP)
    return _n_flips(edges, spent) <= min(SETTINGS.most_flips, room)


def _n_flips(edges: ProtectedEdges, spent: float) -> float:
    return edges.flip_chance(spent) * edges.n_rows * (edges.n_rows - 1) / 2


def _note_no_reserve(edges: ProtectedEdges, mechanism: str) -> None:
    sentence = f"{mechanism} suits this call better, but {_NO_RESERVE}. Gaussian noise is used."
    warnings.warn(sentence, stacklevel=3)
    edges.note(sentence)
