"""A private subspace, compression, a noisy release and sparse subspace clustering, in one call."""

import npm_toolkit as nt
from npm_toolkit.diagnostics.clustering import accuracy

points, truth = nt.datasets.union_of_subspaces(1000, 1000, 3, 3, seed=0)
result = nt.private_cluster(points, 3, unit=nt.Entry(0.16), epsilon=2, delta=1e-6, n_components=9)

print(f"{accuracy(truth, result.labels):.1%} of points labelled right")
for record in result.trace:
    print(f"{record.stage:<9} coherence {record.coherence:5.2f}  change {record.change:.3f}")
print(result.receipt)

# The release is already private, so clustering it again costs nothing.
print(len(set(nt.SubspaceClustering(None).fit_predict(result.release))), "clusters, when not told how many")
