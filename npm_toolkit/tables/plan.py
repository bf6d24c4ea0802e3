"""How a table's budget is divided. What the preparation leaves goes to the covariance or the iteration."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PlanSettings:
    """The most that each kind of release takes. It takes less where that already makes its error `enough`."""

    # A number for each column, from clipped rows: a mean, or the variances.
    means: float = 0.1
    # A histogram for each column: of its magnitudes, or of its tails.
    histograms: float = 0.08
    # Without bounds, the histogram of magnitudes has more octaves in which noise can pass for data.
    unbounded_histogram: float = 0.22
    # Sums for each column from its own cells: all rounds of its location together, or its moments.
    cells: float = 0.17
    # No further round of the preparation is begun that would leave less than this for the mechanism.
    least_left: float = 0.3
    # A relative error that is not worth lowering.
    enough: float = 1e-4


PLAN = PlanSettings()
