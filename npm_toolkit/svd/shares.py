"""Keep as many released components as a share of the variance takes."""

import warnings
from dataclasses import replace

from torch import Tensor

from npm_toolkit.mechanisms.plan import Solution
from npm_toolkit.notices import MostlyNoiseWarning

# A method that pays for each component seeks this many. More would drown them all in noise.
MOST_SOUGHT = 20


def reaching_share(solution: Solution, share: float, energy: float) -> Solution:
    """Return the fewest components whose variance is `share` of `energy`, but none that is only noise."""
    reached = solution.values.square().cumsum(dim=0)
    if len(reached) == len(solution.right):
        energy = min(energy, float(reached[-1]))
    needed = int((reached < share * energy).sum()) + 1
    k = min(needed, max(int((solution.values > solution.noise_floor).sum()), 1))
    if k < needed:
        limit = "were sought" if k == len(reached) else "stand out from the noise"
        warnings.warn(
            f"Only {k} components {limit}. They hold {float(reached[k - 1]) / energy:.0%} of the "
            f"variance, not {share:.0%}. Pass a whole number as n_components to get more.",
            MostlyNoiseWarning,
            stacklevel=3,
        )
    each = {name: value[..., :k] for name, value in vars(solution).items() if isinstance(value, Tensor)}
    return replace(solution, **each)  # type: ignore[arg-type]
