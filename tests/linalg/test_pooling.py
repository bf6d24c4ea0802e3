import numpy as np
import pytest
import torch

from npm_toolkit.linalg.pooling import Pool
from npm_toolkit.linalg.subspaces import orthonormalize
from npm_toolkit.privacy.receipt import Noisy


def normal(seed, *shape):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape))


MATRIX = normal(0, 4000, 6)
BASIS = orthonormalize(normal(1, 6, 2))


def test_pooling_averages_the_noise_and_knows_what_is_left():
    pool = Pool()
    for seed in range(2, 11):
        multiplier = BASIS @ orthonormalize(normal(seed, 2, 2))
        pool.add(multiplier, Noisy(MATRIX @ multiplier + 3 * normal(seed + 20, 4000, 2), 3.0))
    image, covariance, _ = pool.times(BASIS)
    assert covariance.diagonal().tolist() == pytest.approx([1, 1])
    assert (image - MATRIX @ BASIS).var() == pytest.approx(1, rel=0.05)


@pytest.mark.parametrize("memory", [1, 0.7, 0.3, 0])
def test_products_are_weighted_by_precision_and_age(memory):
    scales = np.random.default_rng(0).uniform(1, 3, 20)
    products = np.random.default_rng(1).standard_normal((20, 30, 2))
    pool = Pool()
    for product, scale in zip(products, scales, strict=True):
        pool.add(BASIS, Noisy(torch.from_numpy(product), scale), memory)
    ages = float(memory) ** np.arange(20)[::-1]
    weights = np.where(ages > 0.01, ages, 0) / scales**2
    weights /= weights.sum()
    image, covariance, _ = pool.times(BASIS)
    np.testing.assert_allclose(image, np.tensordot(weights, products, 1), atol=1e-5)
    np.testing.assert_allclose(covariance.diagonal(), weights**2 @ scales**2, rtol=1e-5)


def test_products_with_other_subspaces_combine_to_the_one_asked_for():
    pool = Pool()
    for multiplier in orthonormalize(normal(2, 6, 6)).split(2, dim=1):
        pool.add(multiplier, Noisy(MATRIX @ multiplier, 1.0))
    assert pool.times(BASIS)[2].max() < 1e-3
    np.testing.assert_allclose(pool.times(BASIS)[0], MATRIX @ BASIS, atol=1e-5)
    np.testing.assert_allclose(
        pool.image(BASIS)[0].norm(dim=0), torch.linalg.svdvals(MATRIX @ BASIS), rtol=1e-5
    )


def test_a_product_far_above_its_noise_keeps_its_digits():
    axes = torch.eye(6, dtype=torch.float64)[:, :2]
    pool = Pool()
    pool.add(axes, Noisy(MATRIX[:, :2], 1.0))
    pool.add(axes, Noisy(MATRIX[:, :2], 1e-12))
    np.testing.assert_allclose(pool.times(axes)[0], MATRIX[:, :2], rtol=1e-12)


def test_what_the_multipliers_miss_of_a_basis_is_guessed_and_marked():
    axes = torch.eye(6, dtype=torch.float64)
    pool = Pool()
    pool.add(axes[:, :1], Noisy(MATRIX[:, :1], 1.0))
    image, _, guessed = pool.times(0.6 * axes[:, :1] + 0.8 * axes[:, 1:2])
    np.testing.assert_allclose(image, MATRIX[:, :1] / 0.6, rtol=1e-5)
    assert (guessed / image.norm()).item() == pytest.approx(1 - 0.6**2)
