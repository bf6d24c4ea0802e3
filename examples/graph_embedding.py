"""Embed a graph's nodes so that no single edge is revealed, and find its communities."""

import numpy as np
from scipy import sparse
from sklearn.cluster import KMeans

import npm_toolkit as nt
from npm_toolkit.diagnostics.clustering import accuracy

communities = np.arange(1500) % 3
odds = np.where(communities[:, None] == communities, 0.25, 0.02)
edges = sparse.csr_array(np.triu(np.random.default_rng(0).random(odds.shape) < odds, 1))

result = nt.private_svd(edges + edges.T, 3, unit=nt.Entry(1, symmetric=True), epsilon=1, delta=1e-6)
found = KMeans(3, n_init=5).fit_predict(result.components.T)
print(f"{accuracy(communities, found):.1%} of nodes are in the right community")
print(result.receipt)
