"""A private subspace, compression, private landmarks and a Lasso on them, protecting each person."""

import npm_toolkit as nt
from npm_toolkit.diagnostics.clustering import accuracy

points, truth = nt.datasets.union_of_subspaces(12_000, 60, 3, 4, noise=0.3, seed=0)
result = nt.private_cluster(points, 3, unit=nt.Row(1), epsilon=2, delta=1e-6)
exact = nt.SubspaceClustering(3, n_landmarks=200).fit(points)

for name, labels in (("private", result.predict(points)), ("not private", exact.labels_)):
    print(f"{name}: {accuracy(truth, labels):.1%} of points labelled right")
print(f"{len(result.landmarks)} landmarks, and clusters of about {result.sizes.round()} people")
for record in result.trace:
    print(f"{record.stage:<10} coherence {record.coherence:5.2f}  change {record.change:.3f}")
print(result.receipt)
nt.plots.save(nt.plots.landmark_graph(result.affinity, result.landmark_labels), "landmarks.png")
