"""The handle for `Entry` and `Spectral`: products of the matrix with a public multiplier Q.

Neighbours differ by a matrix E, so their products differ by EQ. Nothing is clipped or normalized.
"""

import math
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from npm_toolkit.data.devices import Device, require_memory
from npm_toolkit.data.executor import is_dask
from npm_toolkit.data.frames import aligned_by_label
from npm_toolkit.data.matrix.blocks import CACHED_BYTES
from npm_toolkit.data.matrix.inputs import open_rows, require_symmetric
from npm_toolkit.data.matrix.passes import Rows
from npm_toolkit.privacy import rounding
from npm_toolkit.privacy.budget import Sensitive
from npm_toolkit.privacy.clipping import row_norms
from npm_toolkit.privacy.handle import Handle, PrivacyParameters
from npm_toolkit.privacy.receipt import Noisy
from npm_toolkit.privacy.units import Edge, Entry, Spectral

# Taller blocks would be no faster, and would narrow the limit on the size of the entries.
_MAX_HEIGHT = 2**15


class ProtectedCells(Handle[Entry | Edge | Spectral]):
    """A matrix whose shape is public, and whose entries are not."""

    def __init__(
        self, X: Any, unit: Entry | Edge | Spectral, parameters: PrivacyParameters, device: Device = None
    ) -> None:
        super().__init__(unit, parameters)
        if is_dask(X) and hasattr(X, "columns"):
            raise ValueError(
                f"{type(unit).__name__} matches rows by position, and a Dask frame's have no fixed order. "
                "Pass X.compute(), a Dask array, or the path of Parquet data."
            )
        self._rows = self._in_safe_blocks(self._opened(X, device))
        self.n_rows = self._rows.n_rows
        self.n_columns = self._rows.n_columns
        self.device = self._rows.device
        if isinstance(unit, Entry) and unit.symmetric:  # An Edge's graph is checked as it is read.
            require_symmetric(self._rows)

    def _opened(self, X: Any, device: Device) -> Rows:
        return open_rows(aligned_by_label(X) if self.symmetric else X, device)

    def _in_safe_blocks(self, rows: Rows) -> Rows:
        rows = rows.at_most(_MAX_HEIGHT)
        shape = rows.n_rows, rows.n_columns
        extent = rows.survey()
        self._sparse = extent.sparse
        norm = math.sqrt(rows.sum(lambda block: block.norms.square().sum()))
        height = rounding.unclipped_height(extent, norm, shape, self.unit.max_change, self.pure)
        return replace(rows, max_height=height)

    @property
    def symmetric(self) -> bool:
        """Whether the unit says so. The data is never asked."""
        return isinstance(self.unit, Edge) or (isinstance(self.unit, Entry) and self.unit.symmetric)

    def prepare(self, width: int, copies: int = 24, other_bytes: float = 0) -> None:
        """Before the charge, check the memory for `copies` of an iterate, and compile its product."""
        n = self.n_rows if self.symmetric else self.n_rows + self.n_columns
        job = f"Iterating on {n:,} × {width:,}"
        require_memory(8 * copies * n * width + other_bytes, job, "Ask for a lower k.", self.device)
        if self._sparse and self.device.type == "cpu" and 8 * self.n_columns * width > CACHED_BYTES:
            import_module("npm_toolkit.data.matrix.kernels")

    def product(self, multiplier: Tensor, share: float, name: str, *, transposed: bool = False) -> Noisy:
        """AQ, or AᵀQ."""
        self._public(multiplier, self.n_rows if transposed else self.n_columns, None)
        value = self._rows.transposed_times(multiplier) if transposed else self._rows.times(multiplier)
        if isinstance(self.unit, Spectral):
            # Column j of EQ has length at most Δ‖qⱼ‖, and so summed magnitude at most √n times that.
            lengths = multiplier.norm(dim=0)
            l2 = lengths.norm()
            l1 = math.sqrt(len(value)) * lengths.sum()
        else:
            # Cell (i, j) moves row i of the product by Δ times row j of Q. Its mirror does so for (j, i).
            moved = min(2 if self.symmetric else 1, len(multiplier))
            l2 = row_norms(multiplier).topk(moved).values.norm()
            l1 = multiplier.abs().sum(dim=1).topk(moved).values.sum() if self.pure else math.inf
        change = self.unit.max_change
        return self._budget.release(Sensitive(value, change * float(l2), change * float(l1)), share, name)

    def two_sided_product(self, left: Tensor, right: Tensor, share: float) -> Noisy:
        """UᵀAV, a small matrix."""
        self._public(left, self.n_rows, None)
        right = self._public(right, self.n_columns, None).contiguous()
        value = self._rows.sum(lambda block: left[block.rows].T @ block.times(right))
        if isinstance(self.unit, Spectral):
            l2 = float(torch.linalg.matrix_norm(left, 2) * right.norm())
            l1 = l2 * math.sqrt(value.numel())
        else:
            # Cell (i, j) moves it by Δ times the outer product of row i of U and row j of V.
            cells = 2 if self.symmetric else 1
            l2 = cells * float(row_norms(left).max() * row_norms(right).max())
            l1 = cells * float(left.abs().sum(dim=1).max() * right.abs().sum(dim=1).max())
        change = self.unit.max_change * rounding.WHOLE_SUM_MARGIN
        return self._budget.release(Sensitive(value, change * l2, change * l1), share, "singular values")
