"""The customary figures that the library, the commands and the audit share."""

USUAL_DELTA = 1e-6
# The length of a list of recommendations, when it is shown and when it is scored.
LIST_LENGTH = 10
# The chance that an interval misses, or that a finding is false.
SIGNIFICANCE = 0.05
