"""Embed a graph's nodes so that no single edge is revealed, and find its communities."""

import numpy as np
from scipy import sparse
from sklearn.cluster import spectral_clustering

import npm_toolkit as nt
from npm_toolkit.diagnostics.clustering import accuracy

communities = np.arange(1500) % 3
odds = np.where(communities[:, None] == communities, 0.25, 0.02)
edges = sparse.csr_array(np.triu(np.random.default_rng(0).random(odds.shape) < odds, 1), dtype=float)
graph = edges + edges.T

embedding = nt.private_svd(graph, 3, unit=nt.Edge(), epsilon=1, delta=1e-6)
print(embedding, embedding.alignment.round(2))

found = nt.private_cluster(graph, 3, unit=nt.Edge(), epsilon=1, delta=1e-6)
exact = spectral_clustering(graph, n_clusters=3, eigen_solver="lobpcg", random_state=0)
for name, labels in (("private", found.labels), ("not private", exact)):
    print(f"{name}: {accuracy(communities, labels):.1%} of nodes are in the right community")
print(found.receipt)
