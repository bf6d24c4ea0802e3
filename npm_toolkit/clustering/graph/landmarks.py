"""Cut the small, dense graph in which two landmarks are linked by the points that use both."""

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from npm_toolkit.clustering.graph.spectral import leading_eigenvectors
from npm_toolkit.engine.loop import Trace
from npm_toolkit.engine.subspaces import unit_rows

_KMEANS_STARTS = 10


def cut_landmarks(graph: Tensor, n_clusters: int, rng: np.random.Generator) -> tuple[Tensor, Trace]:
    """Label each landmark. It counts as much as its degree, which is about the number of its points."""
    from sklearn.cluster import KMeans

    affinity = sp.csr_array(graph.cpu().numpy())
    _, vectors, trace = leading_eigenvectors(affinity, n_clusters, rng, graph.device)
    kmeans = KMeans(n_clusters, n_init=_KMEANS_STARTS, random_state=int(rng.integers(2**31)))
    labels = kmeans.fit_predict(unit_rows(vectors).cpu().numpy(), sample_weight=affinity.sum(axis=1))
    return torch.from_numpy(labels).to(graph.device, torch.long), trace
