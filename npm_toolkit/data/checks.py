"""Checks of simple arguments, with errors that name the argument."""

import math
import os
import sys
from collections.abc import Collection
from numbers import Integral, Real
from pathlib import Path
from typing import Any


def check_count(name: str, value: Any, low: int = 1, high: int | None = None, limit: str = "") -> int:
    """Return `value` as an int from `low` to `high`. `limit` says what `high` is."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    count = int(value)
    if high is None and count < low:
        raise ValueError(f"{name} must be at least {low}, not {count}.")
    if high is not None and not low <= count <= high:
        raise ValueError(f"{name} must be from {low} to {high}{f' ({limit})' if limit else ''}, not {count}.")
    return count


def check_positive(name: str, value: Any) -> float:
    """Return `value` as a finite float above zero."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number above 0, not {value!r}.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number above 0, not {value}.")
    return float(value)


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    """Refuse a value that is not one of `choices`."""
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def is_tensor(value: Any) -> bool:
    """Say whether `value` is a tensor, without importing torch, which takes seconds."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def check_apart(public: Any, private: Any) -> None:
    """Refuse a path of public rows that is the path of the private ones, holds it, or lies in it."""
    if isinstance(public, str | os.PathLike) and isinstance(private, str | os.PathLike):
        first, second = Path(public).resolve(), Path(private).resolve()
        if first.is_relative_to(second) or second.is_relative_to(first):
            raise ValueError(
                f"{public} has rows of {private}, which is to be protected. Public rows are not, "
                "so keep them in a separate file or folder."
            )
