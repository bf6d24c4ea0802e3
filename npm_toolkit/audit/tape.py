"""Record the noise of a run, and replay it on a neighbouring input.

A replay is handed the recorded noisy values in place of its own. So both runs have seen the same releases at
every step, which is the situation that the composition theorem reasons about. The mechanisms have no hooks
for this: the methods of `Noise` are wrapped while a run lasts.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from npm_toolkit.privacy.budget import Budget
from npm_toolkit.privacy.noise import Noise


@dataclass(frozen=True)
class Draw:
    """One use of noise: the `exact` value that went in, and the `noisy` one that came out.

    In a selection, `keys` names the entries, and one user may hold `max_keys` of them.
    """

    mechanism: str
    scale: float
    exact: Tensor
    noisy: Tensor
    keys: tuple[str, ...] | None = None
    max_keys: int = 0

    def at(self, values: Tensor, keys: Sequence[str]) -> Tensor:
        """Return a selection's `values` at other keys. A key that it lacks has 0."""
        known = dict(zip(self.keys or (), values.tolist(), strict=False))
        return values.new_tensor([known.get(key, 0.0) for key in keys])


@contextmanager
def taped(replay: Sequence[Draw] = ()) -> Iterator[list[Draw]]:
    """Collect every draw of noise, in order. Draws take their outcome from `replay`, as far as it fits."""
    tape = _Tape(replay)
    with (
        patch.object(Noise, "add", _as_method(tape.add, Noise.add)),
        patch.object(Noise, "direction", _as_method(tape.direction, Noise.direction)),
        patch.object(Noise, "gaussian", _as_method(tape.raw, Noise.gaussian)),
        patch.object(Noise, "laplace", _as_method(tape.raw, Noise.laplace)),
        patch.object(Budget, "select", _as_method(tape.select, Budget.select)),
    ):
        yield tape.draws


def _as_method(wrapper: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **options: wrapper(original.__get__(self), *args, **options)


class _Tape:
    """Each public method wraps the method that it is given first."""

    def __init__(self, replay: Sequence[Draw]) -> None:
        self.draws: list[Draw] = []
        self._replay = replay
        self._drawing = False
        self._selection: tuple[tuple[str, ...] | None, int] = None, 0

    def add(self, add: Any, value: Tensor, mechanism: str, scale: float, **options: Any) -> Tensor:
        return self._draw(lambda: add(value, mechanism, scale, **options), mechanism, scale, value)

    def direction(self, direction: Any, score: Tensor, scale: float) -> Tensor:
        return self._draw(lambda: direction(score, scale), "exponential", scale, score)

    def raw(self, sample: Any, count: int) -> Any:
        """Note noise that is drawn outside any release. No receipt has a line that matches it."""
        if not self._drawing:
            self.draws.append(Draw("raw", 1.0, torch.zeros(count), torch.zeros(count)))
        return sample(count)

    def select(self, select: Any, counts: Any, keys: Sequence[str], max_keys: int, *rest: Any) -> Any:
        self._selection = tuple(sorted(keys)), max_keys
        return select(counts, keys, max_keys, *rest)

    def _draw(self, sample: Callable[[], Tensor], mechanism: str, scale: float, exact: Tensor) -> Tensor:
        (keys, max_keys), self._selection = self._selection, (None, 0)
        recorded = self._replay[len(self.draws)] if len(self.draws) < len(self._replay) else None
        if recorded and keys is not None:
            noisy = recorded.at(recorded.noisy, keys)
        elif recorded and (recorded.mechanism, recorded.exact.shape) == (mechanism, exact.shape):
            noisy = recorded.noisy
        else:
            self._drawing = True
            noisy = sample()
            self._drawing = False
        # Copies, because the mechanism may go on to change either in place.
        self.draws.append(Draw(mechanism, scale, exact.clone(), noisy, keys, max_keys))
        return noisy.clone()


def aligned(draw: Draw, other: Draw) -> tuple[Tensor, Tensor]:
    """Return the exact values of one release in two runs. A selection's cover the keys of both."""
    if draw.keys is None or other.keys is None:
        return draw.exact, other.exact
    keys = sorted({*draw.keys, *other.keys})
    return draw.at(draw.exact, keys), other.at(other.exact, keys)
