"""Subspace iteration with any step, noisy or not: Y = step(X), X = orthonormalize(Y)."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from npm_toolkit.linalg.subspaces import coherence, distance, orthonormalize, principal_angles
from npm_toolkit.linalg.trace import Record, Trace
from npm_toolkit.privacy.receipt import Noisy


@dataclass(frozen=True)
class Iterate:
    """One state of the loop: the `block` that a step returned, and an orthonormal `basis` of it."""

    index: int
    block: Tensor
    basis: Tensor
    coherence: float
    noise_scale: float
    change: float

    def record(self, stage: str, reference: Tensor | None = None) -> Record:
        """Return what a trace keeps, with the angle to an orthonormal `reference` if there is one."""
        angles = None if reference is None else principal_angles(reference, self.basis)
        return Record(stage, self.coherence, self.noise_scale, self.change, angles)


Step = Callable[[Iterate], Tensor | Noisy]


def power_iterations(step: Step, start: Tensor) -> Iterator[Iterate]:
    """Yield the iterates that follow `start`, without end. Each step runs only when it is asked for."""
    basis = orthonormalize(start)
    iterate = Iterate(0, start, basis, coherence(basis), 0.0, 1.0)
    del start
    while True:
        result = step(iterate)
        block, scale = result if isinstance(result, Noisy) else (result, 0.0)
        basis = orthonormalize(block)
        change = distance(iterate.basis, basis)
        iterate = Iterate(iterate.index + 1, block, basis, coherence(basis), scale, change)
        yield iterate


class Tracer:
    """The trace of a loop that is no power iteration, and so keeps its own state."""

    def __init__(self, start: Tensor | None = None, reference: Tensor | None = None) -> None:
        self._reference = reference
        self.trace: Trace = ()
        self._basis = None if start is None else orthonormalize(start)

    def note(self, stage: str, block: Tensor, noise_scale: float = 0.0) -> None:
        """Record the span of `block`'s columns. A block with other rows than the last has changed wholly."""
        basis = orthonormalize(block)
        change = 1.0
        if self._basis is not None and len(self._basis) == len(basis):
            change = distance(self._basis, basis)
        iterate = Iterate(len(self.trace), block, basis, coherence(basis), noise_scale, change)
        self.trace += (iterate.record(stage, self._reference),)
        self._basis = basis
