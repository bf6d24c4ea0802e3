"""Lower bounds on ε from how well a test tells two neighbours apart."""

import numpy as np
from scipy.special import betaincinv

from npm_toolkit.audit.runs import Run
from npm_toolkit.audit.tape import aligned
from npm_toolkit.conventions import SIGNIFICANCE

# A bound rests on two rates, so each may be wrong with half of the 5% chance.
_RISK = SIGNIFICANCE / 2
# One run in this many chooses the threshold, and takes no part in the bound.
_CHOOSING = 4
_MAX_THRESHOLDS = 200


def epsilon_lower_bound(without: np.ndarray, within: np.ndarray, delta: float) -> float:
    """Return a 95% lower bound on ε from independent values of a statistic, higher `within` than `without`.

    Any event has P(event | one input) ≤ e^ε·P(event | its neighbour) + δ. The event is a tail of the
    statistic, and the two rates get Clopper-Pearson bounds.

    References
    ----------
    Jagielski, Ullman and Oprea, "Auditing Differentially Private Machine Learning: How Private is Private
    SGD?", NeurIPS, 2020.
    """
    split = len(without) // _CHOOSING
    candidates = []
    for rare, common in ((without, within), (-within, -without)):
        # Tails matter most, so thresholds crowd toward the top.
        ranks = np.geomspace(1, 2 * split, _MAX_THRESHOLDS).astype(int)
        thresholds = np.sort(np.r_[rare[:split], common[:split]])[-ranks]
        # Bonferroni's correction, without which the choice would favour a far tail that was lucky.
        bounds = _bounds(rare[:split], common[:split], thresholds, delta, _RISK / _MAX_THRESHOLDS)
        held_out = _bounds(rare[split:], common[split:], thresholds, delta, _RISK)
        candidates.append((bounds.max(), held_out[bounds.argmax()]))
    return max(float(max(candidates, key=lambda candidate: candidate[0])[1]), 0.0)


def _bounds(
    rare: np.ndarray, common: np.ndarray, thresholds: np.ndarray, delta: float, risk: float
) -> np.ndarray:
    def at_least(hits: np.ndarray, trials: int) -> np.ndarray:
        return np.where(hits > 0, betaincinv(hits.clip(1), trials - hits + 1, risk), 0)

    true_rate = at_least(len(common) - np.searchsorted(np.sort(common), thresholds), len(common))
    false_rate = 1 - at_least(np.searchsorted(np.sort(rare), thresholds), len(rare))
    with np.errstate(divide="ignore"):
        return np.log((true_rate - delta).clip(0) / false_rate)


def log_likelihood_ratio(recorded: Run, replayed: Run) -> float:
    """Return how much likelier the releases are from the recorded run's input than from the replayed one's.

    No statistic tells the two apart better. It is approximate for symmetric Laplace noise and leaves out the
    exponential mechanism's normalizer, which can weaken a bound but never make it wrong.
    """
    total = 0.0
    for draw, other in zip(recorded.draws, replayed.draws, strict=False):
        first, second = aligned(draw, other)
        noisy = draw.noisy
        if first.shape != second.shape:
            break  # The runs have parted, which the leak check reports.
        if draw.keys is not None and other.keys is not None:
            # Only keys that both inputs have: the others' noisy counts are never released.
            keys = sorted({*draw.keys} & {*other.keys})
            first = draw.at(draw.exact, keys)
            second = other.at(other.exact, keys)
            noisy = draw.at(noisy, keys)
        if draw.mechanism == "exponential":
            total += float(noisy @ ((first - second) @ noisy)) / draw.scale
        else:
            power = 2 if draw.mechanism == "gaussian" else 1
            near, far = (((noisy - exact) / draw.scale).abs().pow(power).sum() for exact in (first, second))
            total += float(far - near) / power
    return total
