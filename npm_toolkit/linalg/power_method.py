"""The noisy power method on a symmetric matrix, an operator or a stream, with any perturbation."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Generic, TypedDict, Unpack, overload

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from npm_toolkit.data.checks import check_count, check_positive
from npm_toolkit.data.devices import Device, require_memory, resolve_device
from npm_toolkit.data.randomness import Seed, gaussian, public_rng
from npm_toolkit.linalg.loop import Iterate, Trace, power_iterations
from npm_toolkit.linalg.operators import Stream, as_operator
from npm_toolkit.linalg.subspaces import fix_signs, orthonormalize, rayleigh_ritz
from npm_toolkit.notices import ConvergenceWarning
from npm_toolkit.pickling import Pickled
from npm_toolkit.privacy.receipt import Noisy
from npm_toolkit.progress import track
from npm_toolkit.tensors import like_input
from npm_toolkit.types import Array, Table, Values

# A perturbed iteration has no fixed point to stop at.
_PERTURBED_ITERATIONS = 50
# Extracting the eigenpairs costs two more products, so it is tried once in this many iterations.
_CHECK_EVERY = 25
_MAX_ITERATIONS = 1000


@dataclass(frozen=True)
class PowerResult(Pickled, Generic[Values]):
    """The k eigenpairs of largest magnitude, largest first.

    Attributes
    ----------
    components : array of shape (k, n)
        Orthonormal rows.
    eigenvalues, singular_values : arrays of shape (k,)
        With and without their signs.
    trace : tuple of Record
    converged : bool
        Whether the last iterate met the tolerance.
    """

    components: Values
    eigenvalues: Values
    singular_values: Values
    trace: Trace
    converged: bool

    def __repr__(self) -> str:
        k, n = self.components.shape
        state = "converged" if self.converged else "not converged"
        return f"<PowerResult: {k} components of length {n:,}, {len(self.trace)} iterations, {state}>"


Operator = Callable[[Tensor], Tensor | Array]
Perturbation = Callable[[Iterate], Tensor | Array]


class _Options(TypedDict, total=False):
    iterations: int | None
    tolerance: float
    start: Tensor | ArrayLike | None
    reference: Tensor | ArrayLike | None
    seed: Seed
    device: Device
    progress: bool


@overload
def noisy_power_method(
    A: Tensor, k: int, perturb: Perturbation | None = None, **options: Unpack[_Options]
) -> PowerResult[Tensor]: ...
@overload
def noisy_power_method(
    A: Table | Operator | Iterable[Any],
    k: int,
    perturb: Perturbation | None = None,
    **options: Unpack[_Options],
) -> PowerResult[Array]: ...
def noisy_power_method(
    A: Tensor | Table | Operator | Iterable[Any],
    k: int,
    perturb: Perturbation | None = None,
    *,
    iterations: int | None = None,
    tolerance: float = 1e-9,
    start: Any = None,
    reference: Any = None,
    seed: Seed = None,
    device: Device = None,
    progress: bool = False,
) -> PowerResult[Any]:
    """Run Y = A·X + G, X = orthonormalize(Y). This call alone is not private.

    Parameters
    ----------
    A : symmetric matrix, operator, or iterable of batches of rows
        An operator is a SciPy ``LinearOperator``, or a function from an n × k float64 tensor to its
        product. A function needs `start`, or an attribute ``shape``, to give n. A stream gives streaming PCA:
        each step multiplies by the second moments BᵀB / len(B) of the next batch B, which is not centred.
    k : int
        The number of eigenpairs.
    perturb : callable, optional
        Takes the current iterate, whose ``basis`` is the n × k tensor X and which has an ``index`` and a
        ``coherence``, and returns the n × k perturbation G. The result then depends on A only through Y.
    iterations : int, optional
        Run exactly this many, each with one call of an operator. By default a stream is read to its end.
        Otherwise there are 50 with a perturbation, and without one as many as meet `tolerance`.
    tolerance : float
        The part of A·X that may lie outside the subspace.
    start, reference : arrays of shape (k, n), optional
        The first subspace, and one to measure each iterate against in ``trace[t].angles``. The trace then
        also has the two norms of G that the convergence lemma bounds.
    seed, device, progress
        The seed of the random start; ``"cpu"`` or ``"cuda"``; whether to show a progress bar.

    Returns
    -------
    PowerResult
        With tensors if `A` is a tensor, and otherwise NumPy arrays.

    References
    ----------
    Hardt and Price, "The Noisy Power Method: A Meta Algorithm with Applications", NeurIPS 2014.

    Mitliagkas, Caramanis and Jain, "Memory Limited, Streaming PCA", NeurIPS 2013.

    Examples
    --------
    >>> import numpy as np
    >>> noisy_power_method(np.diag([1.0, -5.0, 3.0]), 2).eigenvalues.round(6)
    array([-5.,  3.])
    """
    device = resolve_device(device, A)
    multiply, n = as_operator(A, start, device)
    k = check_count("k", k, 1, n, "the size of the matrix")
    tolerance = check_positive("tolerance", tolerance)
    require_memory(8 * 8 * n * k, f"An iterate of {n:,} × {k:,}", "Lower k.", device)
    stream = multiply if isinstance(multiply, Stream) else None
    # Only then may there be products beyond the iterations. A function may be reading a stream of its own.
    repeatable = perturb is None and not stream and (iterations is None or not callable(A))
    to_tolerance = repeatable and iterations is None
    if iterations is not None:
        iterations = check_count("iterations", iterations)
    elif not stream:
        iterations = _MAX_ITERATIONS if to_tolerance else _PERTURBED_ITERATIONS
    first = (
        gaussian(public_rng(seed), (n, k), device)
        if start is None
        else _tensor("start", start, (k, n), device).T
    )
    reference = reference_basis(reference, n, device)

    noise = torch.zeros_like(first)

    def step(iterate: Iterate) -> Tensor | Noisy:
        nonlocal noise
        try:
            image = _tensor("The operator's product", multiply(iterate.basis), (n, k), device)
        except StopIteration:
            raise ValueError(
                f"The stream ended after {iterate.index} batches. Pass at most that many as iterations=."
            ) from None
        if perturb is None:
            return image
        noise = _tensor("The perturbation", perturb(iterate), (n, k), device)
        return Noisy(image + noise, float(noise.square().mean().sqrt()))

    def extracted(tolerance: float) -> tuple[Tensor, Tensor, bool]:
        """Return the best eigenpairs in the last two subspaces, and whether they meet the tolerance.

        The two together separate a tied pair, and a vector from the next one where that alone decays slowly.
        """
        span = orthonormalize(torch.cat(recent[::-1], dim=1))
        halves = [_tensor("The product", multiply(half), half.shape, device) for half in span.split(k, 1)]
        image = torch.cat(halves, dim=1)
        values, rotation = rayleigh_ritz(span, image, by_magnitude=True)
        vectors = span @ rotation[:, :k]
        return values[:k], vectors, _lies_in(vectors, image @ rotation[:, :k], tolerance)

    trace = []
    recent = [orthonormalize(first)]
    iterates = islice(power_iterations(step, first), iterations)
    for iterate in track(iterates, iterations, "Iterating", progress):
        record = iterate.record("power", reference)
        # A stream's sampling error is part of G, and is not known.
        if reference is not None and not stream:
            whole, along = (float(torch.linalg.matrix_norm(part, 2)) for part in (noise, reference.T @ noise))
            record = replace(record, noise_norm=whole, reference_noise_norm=along)
        trace.append(record)
        # Eigenvalues λ and −λ tied at place k make the subspace alternate, so look two steps back too.
        converged = any(_lies_in(basis, iterate.block, tolerance) for basis in recent)
        recent = [recent[-1], iterate.basis]
        # Where this helps the gap is small, so a residual understates the angle and must be smaller.
        due = to_tolerance and iterate.index % _CHECK_EVERY == 0
        if (to_tolerance and converged) or (due and extracted(tolerance / 100)[2]):
            break
        if stream and iterations is None and not stream.has_more():
            break

    if repeatable:
        values, vectors, exact = extracted(tolerance)
        converged = converged or exact
    else:
        values, rotation = rayleigh_ritz(recent[0], iterate.block, by_magnitude=True)
        vectors = orthonormalize(iterate.block @ rotation)
    if to_tolerance and not converged:
        message = f"No convergence in {iterations} iterations, as the gap after value {k} is small."
        warnings.warn(f"{message} Change k, or pass more iterations.", ConvergenceWarning, stacklevel=2)
    components = (vectors * fix_signs(vectors)).T
    return PowerResult(
        like_input(components, A), like_input(values, A), like_input(values.abs(), A), tuple(trace), converged
    )


def reference_basis(reference: Any, n: int, device: torch.device) -> Tensor | None:
    """Check a caller's reference vectors of length `n`, and return an orthonormal basis of them."""
    if reference is None:
        return None
    shape = np.shape(reference)
    vectors = _tensor("reference", reference, (max(shape[0], 1) if len(shape) > 1 else 1, n), device)
    # Dependent vectors would be filled up with arbitrary ones, whose angles mean nothing.
    if torch.linalg.matrix_rank(vectors) < len(vectors):
        raise ValueError("reference must have linearly independent rows. Drop those that the others span.")
    return orthonormalize(vectors.T)


def _tensor(name: str, value: Any, shape: tuple[int, ...], device: torch.device) -> Tensor:
    try:
        tensor = value.detach() if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    except TypeError:
        raise TypeError(f"{name} must be a dense array of numbers, not {type(value).__name__}.") from None
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, not {tuple(tensor.shape)}.")
    if tensor.is_complex() or not tensor.isfinite().all():
        raise ValueError(f"{name} holds NaN, infinity or complex values.")
    return tensor.to(device, torch.float64)


def _lies_in(basis: Tensor, block: Tensor, tolerance: float) -> bool:
    return bool((block - basis @ (basis.T @ block)).norm() <= tolerance * block.norm())
