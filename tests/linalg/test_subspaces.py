import math

import numpy as np
import pytest
import torch
from scipy.linalg import subspace_angles

from npm_toolkit.linalg import subspaces


def random_block(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape))


@pytest.mark.parametrize("size", [10, 0.1, 1e-10])
def test_angles_agree_with_scipy(size):
    first = random_block(30, 4)
    second = first + size * random_block(30, 4, seed=1)
    angle = subspace_angles(first.numpy(), second.numpy()).max()
    found = subspaces.principal_angles(subspaces.orthonormalize(first), subspaces.orthonormalize(second))
    assert found == pytest.approx((math.cos(angle), math.sin(angle), math.tan(angle)), rel=1e-4)


def test_coherence_runs_from_one_to_n_over_k():
    assert subspaces.coherence(torch.full((16, 1), 0.25)) == pytest.approx(1)
    assert subspaces.coherence(torch.eye(16, 2)) == pytest.approx(8)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_qr_does_not_pass_on_bad_values(bad):
    block = random_block(10, 3)
    block[9, 2] = bad
    with pytest.raises(ValueError, match="NaN or infinity"):
        subspaces.orthonormalize(block)


def test_smooth_qr_meets_the_cap_and_leaves_a_flat_block_alone():
    rng = np.random.default_rng(0)
    flat = random_block(500, 3)
    assert torch.equal(subspaces.smooth_orthonormalize(flat, 20, rng), subspaces.orthonormalize(flat))
    flat[:, 2] = torch.eye(500)[0]
    smooth = subspaces.smooth_orthonormalize(flat, 20, rng)
    assert subspaces.coherence(smooth) <= 20
    assert subspaces.distance(subspaces.orthonormalize(flat[:, :2]), smooth) < 0.3
