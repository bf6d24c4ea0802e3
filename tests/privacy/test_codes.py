import numpy as np
import torch
from sklearn.linear_model import ElasticNet
from sklearn.preprocessing import normalize

from npm_toolkit.cluster.local_means import landmark_codes


def test_codes_are_those_of_a_reference_elastic_net():
    rng = np.random.default_rng(0)
    points, landmarks = normalize(rng.normal(size=(20, 10))), normalize(rng.normal(size=(8, 10)))
    codes = landmark_codes(torch.tensor(points), torch.tensor(landmarks))
    dense = torch.zeros(20, 8, dtype=torch.float64).scatter_(1, codes.columns, codes.weights)
    for point, code in zip(points, dense, strict=True):
        penalty = (landmarks @ point).max() / 2
        net = ElasticNet(2 * penalty / 10, l1_ratio=0.5, positive=True, fit_intercept=False, tol=1e-10)
        np.testing.assert_allclose(code, normalize([net.fit(landmarks.T, point).coef_])[0], atol=5e-3)
    torch.testing.assert_close(codes.gram(8), dense.T @ dense)
