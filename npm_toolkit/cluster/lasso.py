"""Write each point as a sparse combination of the others, exactly.

A round screens all atoms on the device, and solves on the strongest. Rounds repeat until none would enter.
"""

import math
import warnings
from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from npm_toolkit.cluster.active_set import solve_on_candidates, strongest_in_lanes
from npm_toolkit.cluster.points import Points, as_points, row_norms, to_dense
from npm_toolkit.data.checks import check_count, check_positive
from npm_toolkit.data.devices import Device, batch_bytes, require_memory, resolve_device
from npm_toolkit.data.executor import map_on_threads
from npm_toolkit.data.limits import LANES, SMALL_BYTES
from npm_toolkit.data.matrix.blocks import CACHED_BYTES
from npm_toolkit.data.randomness import Seed
from npm_toolkit.notices import ConvergenceWarning
from npm_toolkit.progress import track
from npm_toolkit.tensors import without_autocast
from npm_toolkit.types import Matrix

# A batch has at least this many points, which hides Python's overhead and makes a good matrix product.
_LEAST_BATCH = 256
# With fewer columns than this, products are cheaper than reading a cached Gram matrix.
_MIN_GRAM_COLUMNS = 48
# A round adds dozens of atoms, so only codes with thousands of non-zeros come near this.
_MAX_ROUNDS = 200
# Screening errs by at most this fraction of the penalty.
_SCREENING_ERROR = 1e-3
# An atom whose correlation is below this fraction of the penalty is unlikely to enter in this round.
_NEAR_ENTRY = 0.7


@dataclass(frozen=True)
class Penalty:
    """What each point pays for its code.

    The weight λ of ‖c‖₁ is ``fixed + relative·λ_max``, where λ_max is the least weight that leaves the point
    with no code. The weight of ½‖c‖² is ``ridge·λ``. With ``max_nonzeros``, λ is raised until the code fits.
    With `enough`, a code that has reached that many atoms is kept as it is, exact only on those screened.
    """

    fixed: float = 0.0
    relative: float = 0.0
    ridge: float = 0.0
    max_nonzeros: int | None = None
    enough: float = np.inf


@dataclass(frozen=True)
class _Lasso:
    """The points, or their Gram matrix, as a `table` for the solver and `on_device` for screening.

    A residual is a combination of the table's rows. Times `atoms` it gives its correlations. For a Gram
    matrix `atoms` is None, as the combination is the correlations already.
    """

    table: np.ndarray
    on_device: Tensor
    atoms: Tensor | None
    penalty: Penalty

    def codes(self, targets: np.ndarray) -> tuple[sp.csr_array, int]:
        """Return the targets' codes, and how many of them stopped short."""
        penalty = self.penalty
        nearest, strengths = self._screened(targets[:, None], np.ones((len(targets), 1)))
        fitting = strengths.max(axis=1).astype(float)
        lowest = penalty.fixed + penalty.relative * fitting
        if penalty.max_nonzeros is None:
            return self._solved(targets, nearest, lowest)
        # Each point's λ is bisected, between one whose code fits the cap and one whose code does not.
        overflowing = np.zeros(len(targets))
        rows = np.flatnonzero(fitting > lowest)
        # λ_max is screened in float32, so a narrower interval would say no more.
        resolution = np.finfo(np.float32).eps * fitting
        while len(rows):
            trial = np.maximum((fitting + overflowing) / 2, lowest)[rows]
            sizes = np.diff(self._solved(targets[rows], nearest[rows], trial)[0].indptr)
            fits = sizes <= penalty.max_nonzeros
            fitting[rows[fits]] = trial[fits]
            overflowing[rows[~fits]] = trial[~fits]
            is_open = fitting > np.maximum(lowest, overflowing + resolution)
            rows = rows[(sizes != penalty.max_nonzeros) & is_open[rows]]
        return self._solved(targets, nearest, np.maximum(fitting, lowest))

    def _solved(
        self, targets: np.ndarray, atoms: np.ndarray, penalties: np.ndarray
    ) -> tuple[sp.csr_array, int]:
        """Solve at these penalties, from the candidates `atoms`. Also count the codes that stopped short."""
        rows = np.arange(len(targets))
        atoms = atoms.copy()
        weights = np.zeros(atoms.shape)
        finished = []
        for left in reversed(range(_MAX_ROUNDS)):
            is_open = np.empty(len(rows), bool)
            problem = self.table, self.atoms is None, targets[rows], penalties[rows], self.penalty.ridge
            solve_on_candidates(*problem, atoms, weights, is_open)
            sizes = (atoms >= 0).sum(axis=1)
            atoms, weights = (each[:, : sizes.max(initial=0)] for each in (atoms, weights))
            is_open &= sizes < self.penalty.enough
            terms = np.c_[targets[rows], atoms], np.c_[np.ones(len(rows)), -weights]
            candidates, strengths = self._screened(*(each[is_open] for each in terms))
            ratios = strengths / penalties[rows[is_open], None]
            violated = ratios.max(axis=1) > 1 - _SCREENING_ERROR
            is_open[is_open] = violated
            done, slots = np.nonzero((atoms >= 0) & ~(is_open & (left > 0))[:, None])
            finished.append((weights[done, slots], rows[done], atoms[done, slots]))
            if not len(rows := rows[is_open]):
                break
            atoms = np.c_[atoms[is_open], np.where(ratios > _NEAR_ENTRY, candidates, -1)[violated]]
            weights = np.c_[weights[is_open], np.zeros((len(rows), LANES))]
        values, *places = map(np.concatenate, zip(*finished, strict=True))
        return sp.csr_array((values, places), (len(targets), len(self.table))), len(rows)

    @without_autocast()
    def _screened(self, terms: np.ndarray, factors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each residual's strongest unused atom per lane, or -1, and their |correlations|.

        A residual is the sum of the table's rows `terms` times their `factors`. A term of -1 is padding.
        """
        on_device = partial(torch.as_tensor, device=self.on_device.device)
        rows, slots = np.nonzero(terms >= 0)
        used = terms[rows, slots]
        scores = embedding_bag(
            on_device(used),
            self.on_device,
            on_device(np.flatnonzero(slots == 0)),
            mode="sum",
            per_sample_weights=on_device(factors[rows, slots], dtype=self.on_device.dtype),
        )
        if self.atoms is not None:
            # Residuals are formed in float64, so float32 errs by 1e-7 of the residual, not of the point.
            scores = scores.float() @ self.atoms
        width = scores.shape[1]
        scores.view(-1).index_fill_(0, on_device((rows * width + used)[used < width]), 0)
        # Atom j is in lane j mod LANES, and each lane offers its strongest atom. That costs a tenth of
        # a top-k, and finds two thirds of it, the strongest of all included.
        found = _deepest(scores.unflatten(1, (-1, LANES))) * LANES + on_device(np.arange(LANES))
        strengths = scores.gather(1, found).abs().cpu().numpy()
        return np.where(strengths > 0, found.cpu().numpy(), -1), strengths


def _deepest(scores: Tensor) -> Tensor:
    if scores.device.type != "cpu":
        return scores.abs().argmax(dim=1)
    # torch's argmax is not vectorized on a CPU.
    depth = np.empty((len(scores), LANES), np.int32)
    strongest_in_lanes(scores.numpy(), depth)
    return torch.from_numpy(depth)


def _in_lanes(matrix: np.ndarray, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Copy a matrix, with zero columns up to a multiple of the lanes."""
    filled = torch.zeros(len(matrix), matrix.shape[1] + -matrix.shape[1] % LANES, dtype=dtype, device=device)
    filled[:, : matrix.shape[1]] = torch.from_numpy(matrix)
    return filled


def code_points(
    points: Points, penalty: Penalty, device: torch.device, *, n_atoms: int = 0, progress: bool = False
) -> sp.csr_array:
    """Return each point's exact code on the others; or, after `n_atoms` points, the rest's on those.

    The points are float64 and their largest norm is near 1.
    """
    n_points, n_columns = points.shape
    # The Gram matrix is held twice, in at most 8 bytes a cell.
    if not n_atoms and 16 * n_points**2 <= SMALL_BYTES and n_columns >= _MIN_GRAM_COLUMNS:
        table = to_dense(points @ points.T)
        is_coarse = max(penalty.fixed, penalty.relative) * _SCREENING_ERROR >= np.finfo(np.float32).resolution
        lasso = _Lasso(
            table, _in_lanes(table, torch.float32 if is_coarse else torch.float64, device), None, penalty
        )
    else:
        what = f"Coding {n_points:,} points in {n_columns:,} columns"
        require_memory(
            12 * n_points * n_columns, what, "Compress the points with a projection first.", device
        )
        table = to_dense(points)
        atoms = _in_lanes(table[: n_atoms or n_points].T, torch.float32, device)
        lasso = _Lasso(table, torch.from_numpy(table).to(device), atoms, penalty)

    # On a CPU a batch's scores stay in the cache. On a GPU the threads share its memory.
    n_threads = torch.get_num_threads()
    fitting = batch_bytes(device, CACHED_BYTES * n_threads) // (4 * (n_atoms or n_points) * n_threads)
    n_batches = math.ceil((n_points - n_atoms) / max(fitting, _LEAST_BATCH))
    batches = np.array_split(np.arange(n_atoms, n_points), n_batches)
    # The solver runs on the CPU wherever screening does, so the batches always share its threads.
    results = map_on_threads(lasso.codes, batches, torch.device("cpu"))
    solved = list(track(results, len(batches), "Coding points", progress))
    if unfinished := sum(count for _, count in solved):
        warnings.warn(
            f"The Lasso stopped short for {unfinished} points after {_MAX_ROUNDS} rounds. "
            "Raise the penalty, or set max_nonzeros.",
            ConvergenceWarning,
            stacklevel=3,
        )
    return sp.vstack([codes for codes, _ in solved], format="csr")


def compile_solver() -> None:
    """Compile the kernels now, or load them from their cache, by coding two points."""
    code_points(np.ones((2, 1)), Penalty(relative=1 / 2), torch.device("cpu"))


def warn_if_trivial(codes: sp.csr_array, points_with_length: np.ndarray) -> None:
    """Warn when the penalty left most points with no code."""
    empty = int((np.diff(codes.indptr) == 0)[points_with_length].sum())
    if 2 * empty > points_with_length.sum():
        warnings.warn(
            f"The solution is trivial: {empty} of {len(points_with_length)} points have no coefficients. "
            "The penalty must be below a point's largest inner product with another, so lower it.",
            ConvergenceWarning,
            stacklevel=3,
        )


def sparse_codes(
    X: Matrix,
    penalty: float | None = None,
    *,
    max_nonzeros: int | None = None,
    seed: Seed = None,
    device: Device = None,
    progress: bool = False,
) -> sp.csr_array:
    """Solve the Lasso of every row of `X` on the other rows, exactly. This is not private.

    Row i of the result minimizes ½‖xᵢ − cX‖² + penalty·‖c‖₁ with cᵢ = 0. The rows are used as they are.

    Parameters
    ----------
    X : matrix of shape (N, d)
        One point per row.
    penalty : float, optional
        The weight of ‖c‖₁. For unit rows it lies between 0 and 1.
    max_nonzeros : int, optional
        A cap on each row's non-zeros, in place of a penalty. Each row then solves the Lasso at a penalty of
        its own, lowered until the cap is reached. If `penalty` is given too, no row goes below it.
    seed : optional
        Has no effect: the solver draws nothing.
    device : str or torch.device, optional
        Where the points are screened. The small exact problems are always solved on the CPU.
    progress : bool
        Show a progress bar.

    Returns
    -------
    scipy.sparse.csr_array of shape (N, N)

    Warns
    -----
    ConvergenceWarning
        If the solver stopped short, or the penalty left most points with no coefficients.

    References
    ----------
    Y.-X. Wang and H. Xu, "Noisy sparse subspace clustering", Journal of Machine Learning Research, 2016.

    The solver: D. Goldfarb and A. Idnani, "A numerically stable dual method for solving strictly convex
    quadratic programs", Mathematical Programming, 1983.

    Examples
    --------
    >>> sparse_codes([[1, 0], [2, 0], [0, 1], [0, -1]], penalty=0.2).toarray().round(2)
    array([[ 0.  ,  0.45,  0.  ,  0.  ],
           [ 1.8 ,  0.  ,  0.  ,  0.  ],
           [ 0.  ,  0.  ,  0.  , -0.8 ],
           [ 0.  ,  0.  , -0.8 ,  0.  ]])
    """
    resolved = resolve_device(device, X)
    rule = checked_penalty(penalty, max_nonzeros)
    if rule is None:
        raise ValueError("Pass penalty (0.02 suits unit rows with little noise), or max_nonzeros.")
    points = as_points(X)
    norms = row_norms(points)
    if not norms.any():
        return sp.csr_array((len(norms), len(norms)))
    # The codes do not change when the points are scaled by s and the penalty by s².
    scale = 2.0 ** np.round(np.log2(norms.max()))
    scaled = Penalty(rule.fixed / scale**2, max_nonzeros=rule.max_nonzeros)
    codes = code_points(points if scale == 1 else points / scale, scaled, resolved, progress=progress)
    warn_if_trivial(codes, norms > 0)
    return codes


def checked_penalty(penalty: float | None, max_nonzeros: int | None) -> Penalty | None:
    """Return the plain Lasso that a caller's arguments ask for, or None if they gave neither."""
    if penalty is None and max_nonzeros is None:
        return None
    return Penalty(
        fixed=0.0 if penalty is None else check_positive("penalty", penalty),
        max_nonzeros=None if max_nonzeros is None else check_count("max_nonzeros", max_nonzeros),
    )
