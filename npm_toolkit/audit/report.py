"""Put the four checks together, and give a finding for each kind of release and each mechanism."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from npm_toolkit.audit.cases import EPSILON, Case, all_cases
from npm_toolkit.audit.faults import find_faults, movement
from npm_toolkit.audit.neighbours import Pair
from npm_toolkit.audit.runs import Run, run_and_replay
from npm_toolkit.audit.single_releases import SINGLE_RELEASES, SingleRelease
from npm_toolkit.audit.statistics import epsilon_lower_bound, log_likelihood_ratio
from npm_toolkit.privacy.accounting import Guarantee, gaussian_epsilon
from npm_toolkit.privacy.budget import Budget
from npm_toolkit.privacy.noise import Sampler
from npm_toolkit.privacy.units import Neighbours
from npm_toolkit.progress import track

# Draws of a single release on each neighbour. The quick number still catches a quarter of the noise.
COPIES = 2_000_000
QUICK_COPIES = 50_000


@dataclass(frozen=True)
class Finding:
    """A claim of (`epsilon`, `delta`), and what the audit saw.

    Attributes
    ----------
    lower_bound : float or None
        A 95% lower bound on ε, from `runs` runs on each neighbour. None if there were no such runs.
    reached : float or None
        For a mechanism: the largest ε of any one run, from how far the neighbour really moved each release.
    forms, skipped : tuple of str
        The forms of storage that the mechanism was replayed in, and those that need a missing package.
    faults : dict
        For each check that failed, "noise", "receipt", "sensitivity" or "leak", the first thing it found.
    """

    name: str
    epsilon: float
    delta: float
    runs: int
    lower_bound: float | None
    reached: float | None
    faults: dict[str, str]
    forms: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()


def run_audit(runs: int, copies: int, seed: int | None, *, progress: bool = False) -> Iterator[Finding]:
    """Audit everything, or with no `runs` a sample of each case's neighbours.

    Without a seed, single releases draw from the cryptographic generator.
    """
    for release in track(SINGLE_RELEASES, len(SINGLE_RELEASES), "Single releases", progress):
        yield audit_release(release, copies, seed)
    cases = all_cases() if runs else list(_sampled(all_cases()))
    for case in track(cases, len(cases), "Mechanisms", progress):
        yield audit_case(case, runs, seed)


def _sampled(cases: list[Case]) -> Iterator[Case]:
    """Keep each case's first pair, and of its other pairs and forms the one that has had the fewest turns."""
    turns: Counter[Any] = Counter()
    for case in cases:
        first, *others = case.pairs
        available = [form for form in case.stored if form.available]
        chosen = sorted([*available, *others], key=turns.__getitem__)[:1]
        turns.update(chosen)
        pairs = {name: pair for name, pair in case.pairs.items() if name in (first, *chosen)}
        stored = {form: pair for form, pair in case.stored.items() if form in chosen or not form.available}
        yield replace(case, pairs=pairs, stored=stored)


def audit_release(release: SingleRelease, copies: int, seed: int | None) -> Finding:
    guarantee = Guarantee(EPSILON, release.delta, release.selection_delta)
    sampler = Sampler(seed)
    budget = partial(Budget, Neighbours("person"), guarantee, sampler)
    without, within = (release.sample(budget, present, copies).numpy() for present in (False, True))
    bound = epsilon_lower_bound(without, within, release.delta)
    faults = _noise_faults(bound, EPSILON)
    return Finding(release.name, EPSILON, release.delta, len(within), bound, None, faults)


def audit_case(case: Case, runs: int, seed: int | None) -> Finding:
    """Replay every pair and every form once, and the first pair `runs` times more in each direction."""
    rng = np.random.default_rng(seed)
    faults: dict[str, str] = {}
    reached = []

    def compare(name: str, pair: Pair, present: bool = True) -> float:
        recorded, replayed = run_and_replay(case, pair[present], pair[not present], int(rng.integers(2**32)))
        found = find_faults(case, recorded, replayed)
        for check, sentences in found.items():
            faults.setdefault(check, f"With {name}: {sentences[0]}")
        if not found.keys() - {"sensitivity"}:
            reached.append(_epsilon_reached(recorded, replayed))
        return log_likelihood_ratio(recorded, replayed) * (1 if present else -1)

    for name, pair in case.pairs.items():
        compare(name, pair)
    for form, pair in case.stored.items():
        if form.available:
            with form.store(pair) as stored:
                compare(form.name, stored)
    bound = None
    if runs:
        worst = next(iter(case.pairs.items()))
        without, within = (
            np.array([compare(*worst, present) for _ in range(runs)]) for present in (False, True)
        )
        bound = epsilon_lower_bound(without, within, case.delta)
        faults |= _noise_faults(bound, case.epsilon)
    forms = tuple(form.name for form in case.stored if form.available)
    skipped = tuple(form.name for form in case.stored if not form.available)
    furthest = max(reached, default=None)
    return Finding(case.name, case.epsilon, case.delta, runs, bound, furthest, faults, forms, skipped)


def _noise_faults(bound: float, epsilon: float) -> dict[str, str]:
    return {"noise": f"The neighbours are told apart as if ε ≥ {bound:.3g}."} if bound > epsilon else {}


def _epsilon_reached(recorded: Run, replayed: Run) -> float:
    costs = [
        movement(draw, other) / draw.scale for draw, other in zip(recorded.draws, replayed.draws, strict=True)
    ]
    delta = recorded.receipt.delta - recorded.receipt.selection_delta
    return (
        gaussian_epsilon(math.hypot(*costs), delta)
        if recorded.draws[0].mechanism == "gaussian"
        else sum(costs)
    )
