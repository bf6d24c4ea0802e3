"""Differentially private top-k singular vectors: the entry point and its result."""

import warnings
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, TypedDict, Unpack, overload

from numpy.typing import ArrayLike
from torch import Tensor

from npm_toolkit.data.checks import check_count
from npm_toolkit.data.devices import Device
from npm_toolkit.data.randomness import Seed
from npm_toolkit.linalg.loop import Trace
from npm_toolkit.linalg.power_method import reference_basis
from npm_toolkit.linalg.subspaces import fix_signs
from npm_toolkit.notices import MostlyNoiseWarning
from npm_toolkit.privacy.edges import ProtectedEdges
from npm_toolkit.privacy.entries import ProtectedCells
from npm_toolkit.privacy.handle import PrivacyParameters
from npm_toolkit.privacy.rows import ProtectedRows
from npm_toolkit.privacy.units import Edge, Entry, Row, Spectral, refuse_groups
from npm_toolkit.storage.archive import Saved
from npm_toolkit.storage.ledger import Ledger
from npm_toolkit.storage.public_receipt import Receipt, receipt_of
from npm_toolkit.svd.lengths import check_sizes, lengths_at_bound, on_fitting_grid, warn_if_clipped
from npm_toolkit.svd.public import Prior, open_public
from npm_toolkit.svd.solution import Request
from npm_toolkit.svd.solver import resolve, solve
from npm_toolkit.tensors import like_input
from npm_toolkit.types import Array, GroupIds, Matrix, Table, Values

Method = Literal["auto", "power", "covariance", "exponential", "randomized-response"]
_REMEDIES: dict[type, str] = {
    Row: "more rows, fewer columns, a tighter bound",
    Edge: "a denser graph",
    Entry: "a smaller max_change",
    Spectral: "a smaller max_change",
}


@dataclass(frozen=True)
class SVDResult(Saved, Generic[Values]):
    """Released values only: all of it may be published.

    Attributes
    ----------
    components : array of shape (k, d)
        The right singular vectors, as orthonormal rows.
    singular_values, singular_value_noise : arrays of shape (k,)
        The size of the data along each component, largest first, and the standard deviation of its error.
    noise_floor : float
        A component whose singular value is under this is mostly noise.
    left_vectors : array of shape (n, k), or None
        Orthonormal columns. None under `Row`, where they would describe single rows.
    method : str
        The mechanism that ran.
    trace : tuple of Record
    receipt : Receipt
    alignment : array of shape (k,)
        Each component's estimated squared cosine with the true leading subspace.
        None only in a result that was pickled without it.
    clipped_share : float or None
        Under `Row` with `refine`: the estimated part of the summed squares that clipping removed.
    """

    _KIND: ClassVar[str] = "svd"
    _SHAPES: ClassVar[dict[str, str]] = {
        "components": "kd",
        "singular_values": "k",
        "singular_value_noise": "k",
        "left_vectors": "nk?",
        "alignment": "k?",
    }

    components: Values
    singular_values: Values
    singular_value_noise: Values
    noise_floor: float
    left_vectors: Values | None
    method: str
    trace: Trace
    receipt: Receipt
    alignment: Values | None = None
    clipped_share: float | None = None

    def __repr__(self) -> str:
        k, d = self.components.shape
        return f"<SVDResult: {k} components of {d:,} columns, by {self.method}; {self.receipt.headline}>"


class _Options(TypedDict, total=False):
    groups: GroupIds
    method: Method
    refine: bool
    iterations: int | None
    public: Matrix | None
    reference: Tensor | ArrayLike | None
    ledger: Ledger | None
    seed: Seed
    device: Device
    progress: bool


_Unit = Row | Entry | Edge | Spectral


@overload
def private_svd(
    X: Tensor, k: int, *, unit: _Unit, epsilon: float, delta: float, **options: Unpack[_Options]
) -> SVDResult[Tensor]: ...
@overload
def private_svd(
    X: Table, k: int, *, unit: _Unit, epsilon: float, delta: float, **options: Unpack[_Options]
) -> SVDResult[Array]: ...
def private_svd(
    X: Matrix,
    k: int,
    *,
    unit: Row | Entry | Edge | Spectral,
    epsilon: float,
    delta: float,
    groups: GroupIds = None,
    method: Method = "auto",
    refine: bool = True,
    iterations: int | None = None,
    public: Matrix | None = None,
    reference: Tensor | ArrayLike | None = None,
    ledger: Ledger | None = None,
    seed: Seed = None,
    device: Device = None,
    progress: bool = False,
) -> SVDResult[Any]:
    """Return the top `k` singular vectors and values of `X` under differential privacy.

    Parameters
    ----------
    X : matrix of shape (n, d)
        NumPy, SciPy sparse, torch, a data frame, a memory map, a Dask array, or the path of a ``.npy`` file
        or Parquet data. It is not centred: `PrivatePCA` does that.
    k : int
        The number of components.
    unit : Row, Entry, Edge or Spectral
        What is protected.
    epsilon, delta : float
        ``delta=0`` gives pure ε-privacy.
    groups : sequence or str, optional
        With `Row`: each row's person, or the column that holds them. All of a person's rows are protected.
        Without it, a person's id that repeats stops the call. False says that each row is its own person.
    method : {"auto", "power", "covariance", "exponential", "randomized-response"}
        "covariance" is for `Row`, "exponential" for `Row` with ``delta=0``, and the last for `Edge`.
    refine : bool
        False leaves the textbook algorithm: no pooling, rescaling, flattening or shrinkage.
    iterations : int, optional
        Fixes the number of power steps, which otherwise grows with the ratio of signal to noise.
    public : matrix with the columns of `X`, optional
        With `Row`: rows that need no protection, such as a reference panel. They give the start of the power
        method and a prior, which counts only as far as the released values agree with it.
    reference : array of shape (r, d), optional
        Public vectors. Each record of the trace then has their angle to the iterate. The result is the same.
    ledger : Ledger, optional
        Charged for the call, which it refuses if its cap would be passed.
    seed : int, optional
        For tests only: a seeded run is not private.
    device, progress
        ``"cpu"`` or ``"cuda"``; whether to show a progress bar.

    Returns
    -------
    SVDResult
        With tensors if `X` is a tensor, and otherwise NumPy arrays.

    References
    ----------
    .. [1] "power": Hardt and Price, "The Noisy Power Method: A Meta Algorithm with Applications", NeurIPS
       2014; Hardt and Roth, "Beyond Worst-Case Analysis in Private Singular Vector Computation", STOC 2013.
    .. [2] "covariance": Dwork, Talwar, Thakurta and Zhang, "Analyze Gauss: Optimal Bounds for
       Privacy-Preserving Principal Component Analysis", STOC 2014.
    .. [3] "exponential": Amin, Dick, Kulesza, Muñoz Medina and Vassilvitskii, "Differentially Private
       Covariance Estimation", NeurIPS 2019.
    .. [4] "randomized-response": Warner, "Randomized Response: A Survey Technique for Eliminating Evasive
       Answer Bias", Journal of the American Statistical Association, 1965.

    Examples
    --------
    >>> import npm_toolkit as nt
    >>> X = nt.datasets.spiked(20_000, 50, n_spikes=2)
    >>> result = nt.private_svd(X, 2, unit=nt.Row(max_norm=1), epsilon=1, delta=1e-6)
    >>> abs(result.components).argmax(axis=1), result.method
    (array([0, 1]), 'covariance')
    """
    if not isinstance(unit, Row | Entry | Edge | Spectral):
        raise TypeError(
            f"unit must be Row(max_norm), Entry(max_change), Edge() or Spectral(max_change), not {unit!r}."
        )
    parameters = PrivacyParameters(epsilon, delta, ledger, seed, "private_svd")
    data: ProtectedRows | ProtectedCells
    prior = None
    if isinstance(unit, Row):
        data = ProtectedRows(X, unit, parameters, device, groups)
        check_sizes([], [], unit.max_norm)
        k = check_count("k", k, 1, data.n_columns, "the number of columns")
        if public is not None:
            prior = Prior.of(open_public(public, X, data), k)
    elif public is not None:
        raise ValueError("public holds rows like the protected ones, so it needs unit=Row(max_norm).")
    else:
        refuse_groups(groups)
        data = (ProtectedEdges if isinstance(unit, Edge) else ProtectedCells)(X, unit, parameters, device)
        k = check_count("k", k, 1, min(data.n_rows, data.n_columns), "the shorter side of the matrix")
    basis = reference_basis(reference, data.n_columns, data.device)
    request = resolve(data, Request(k, refine, iterations, progress, method, basis, prior))
    clipped = None
    if refine and isinstance(data, ProtectedRows):
        lengths = lengths_at_bound(data)
        clipped = 1 - lengths.kept_fraction(data.unit.max_norm)
        data = on_fitting_grid(data, lengths, lengths.count)
    solution = solve(data, request)
    receipt = receipt_of(data)
    warn_if_mostly_noise(solution.mostly_noise, receipt)
    warn_if_clipped(clipped or 0, "If that is not meant, raise max_norm= (--max-norm).")

    signs = fix_signs(solution.right)
    return SVDResult(
        components=like_input((solution.right * signs).T, X),
        singular_values=like_input(solution.values, X),
        singular_value_noise=like_input(solution.value_noise, X),
        noise_floor=solution.noise_floor,
        left_vectors=None if solution.left is None else like_input(solution.left * signs, X),
        method=solution.method or request.method,
        trace=solution.trace,
        receipt=receipt,
        alignment=like_input(solution.alignment, X),
        clipped_share=clipped,
    )


def warn_if_mostly_noise(noisy: Any, receipt: Receipt) -> None:
    """Warn, from released values alone, when over half of the components are mostly noise."""
    if 2 * noisy.sum() > len(noisy):
        remedy = _REMEDIES[type(receipt.unit)]
        if receipt.delta == 0:
            remedy += ", delta above 0"
        warnings.warn(
            f"The result is mostly noise: {int(noisy.sum())} of {len(noisy)} components are under the "
            f"noise floor. What would help: a larger epsilon, fewer components, {remedy}.",
            MostlyNoiseWarning,
            stacklevel=3,
        )
