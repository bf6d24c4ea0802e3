"""Calls that the project's mypy run checks. They are never executed.

A wrong call ignores the error that it must get, and mypy reports an ignore that is not needed.
"""

from typing import assert_type

import numpy as np
import torch

import npm_toolkit as nt


def right_calls(X: np.ndarray, tensor: torch.Tensor, row: nt.Row) -> None:
    assert_type(nt.private_svd(tensor, 1, unit=row, epsilon=1, delta=0).components, torch.Tensor)
    assert_type(nt.private_svd(X, 1, unit=row, epsilon=1, delta=0).receipt, nt.Receipt)
    assert_type(nt.private_cluster(X, 2, unit=nt.Entry(1), epsilon=1, delta=0), nt.PrivateLabels)
    assert_type(nt.private_cluster(X, "auto", epsilon=1, delta=0), nt.PrivateLandmarks)
    assert_type(nt.complete(X), nt.RatingModel)
    assert_type(nt.complete(X).predict(tensor, tensor), torch.Tensor)
    assert_type(nt.diagnostics.svd.captured_variance(X, X), float)
    assert_type(nt.__version__, str)


def wrong_calls(X: np.ndarray, row: nt.Row) -> None:
    nt.private_svdd(X, 1)  # type: ignore[attr-defined]
    nt.private_svd(X, 1, unit=row, epsilon=1, delta=0, bogus=2)  # type: ignore[call-overload]
    nt.private_svd(X, 1, unit=row, epsilon=1, delta=0, method="fast")  # type: ignore[call-overload]
    print(nt.private_cluster(X, 2, unit=row, epsilon=1, delta=0).labels)  # type: ignore[attr-defined]
