"""The customary figures that the library, the commands and the audit share."""

USUAL_DELTA = 1e-6
# The length of a list of recommendations, when it is shown and when it is scored.
LIST_LENGTH = 10
# The chance that an interval misses, or that a finding is false.
SIGNIFICANCE = 0.05

# Shares of a budget. A rough figure that only steers a threshold, or reports on it, needs the least.
ROUGH_SHARE = 0.003
# A single number needs little, because everybody adds to it.
NUMBER_SHARE = 0.01
# A statistic beside the main release, such as its singular values, a histogram or the nodes' degrees.
STATISTIC_SHARE = 0.03
