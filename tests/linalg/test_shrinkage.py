import numpy as np
import pytest
import torch

from npm_toolkit.linalg import shrinkage
from npm_toolkit.linalg.shrinkage import shrink_rows
from npm_toolkit.linalg.subspaces import distance, orthonormalize


def normal(seed, *shape):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape))


@pytest.mark.parametrize(("n_active", "most"), [(50, 0.5), (2000, 1.01)], ids=["coherent", "flat"])
def test_shrinkage_helps_coherent_vectors_and_does_not_harm_flat_ones(n_active, most):
    signal = normal(0, 2000, 3)
    signal[n_active:] = 0
    signal = orthonormalize(signal)
    noisy = 50 * signal + normal(1, 2000, 3)
    shrunk = shrink_rows(noisy, torch.ones(3, dtype=torch.float64)).block
    assert distance(signal, orthonormalize(shrunk)) < most * distance(signal, orthonormalize(noisy))


@pytest.mark.parametrize("own_bulk", [0, 0.25])
def test_the_leading_eigenvalues_alone_give_the_true_size_along_their_vectors(own_bulk):
    size, deviation = 400, 0.5
    truth, noise = ((half + half.T) / 2**0.5 for half in normal(1, 2, size, size))
    truth = own_bulk * truth + torch.diag(torch.tensor([30.0, -20.0] + [0.0] * (size - 2)))
    values, vectors = torch.linalg.eigh(truth + deviation * noise)
    leading = values.abs().argsort(descending=True)[:10]
    squares, push = shrinkage.denoised_squares(values[leading], deviation, size, float(values.square().sum()))
    np.testing.assert_allclose(squares.sqrt(), (truth @ vectors[:, leading]).norm(dim=0), atol=3 * deviation)
    np.testing.assert_allclose(push[:2], shrinkage.repulsion(values, deviation)[leading[:2]], rtol=0.05)
    assert values[-2] == pytest.approx(shrinkage.noise_edge(np.hypot(deviation, own_bulk), size), rel=0.05)
