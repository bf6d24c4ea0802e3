"""Embed a graph's nodes so that no single edge is revealed, and find its communities."""

import numpy as np
from scipy import sparse

import npm_toolkit as nt
from npm_toolkit.diagnostics.clustering import accuracy

communities = np.arange(1500) % 3
odds = np.where(communities[:, None] == communities, 0.25, 0.02)
edges = sparse.csr_array(np.triu(np.random.default_rng(0).random(odds.shape) < odds, 1))

graph = edges + edges.T

embedding = nt.private_svd(graph, 3, unit=nt.Edge(), epsilon=1, delta=1e-6)
print(embedding, embedding.alignment.round(2))

found = nt.private_cluster(graph, 3, unit=nt.Edge(), epsilon=1, delta=1e-6)
print(f"{accuracy(communities, found.labels):.1%} of nodes are in the right community")
print(found.receipt)
