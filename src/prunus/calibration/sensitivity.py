"""The Fisher matrix F of a layer's outputs: an output error δ costs δᵀ F δ.

The loss often depends on few output directions, which the diagonal of F does not capture.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from prunus.calibration.kernels import multiply_matrices
from prunus.calibration.linear_algebra import (
    add_upper_gram,
    compute_cholesky,
    mirror_upper,
    to_float64,
)
from prunus.structure.groups import Indices
from prunus.structure.pruning import select_indices


@dataclass(frozen=True)
class _FisherConfig:
    # A row's weight is its gradient energy to this power. At 1, a few rows would dominate.
    row_weight_exponent: float = 0.7
    min_shrinkage: float = 0.2


_FISHER = _FisherConfig()


@dataclass(frozen=True)
class Sensitivity:
    """F = L Lᵀ, where `fisher` is either F or its diagonal."""

    fisher: Tensor

    @cached_property
    def _root(self) -> Tensor:
        if self.fisher.ndim == 1:
            return self.fisher.sqrt()[:, None]
        return compute_cholesky(self.fisher, 1e-6 * float(self.fisher.diagonal().mean()) + 1e-30)

    def select_outputs(self, indices: Indices | None) -> "Sensitivity":
        """Return the sensitivity of the outputs at `indices`, or of all outputs for None."""
        if indices is None:
            return self
        return Sensitivity(select_indices(self.fisher, enumerate([indices] * self.fisher.ndim)))

    def apply_weighting(self, columns: Tensor) -> Tensor:
        """Return Lᵀ `columns`, whose squared column norms are the costs of `columns`."""
        if self.fisher.ndim == 1:
            return self._root * columns
        return multiply_matrices(self._root.T, columns)

    def compute_projection(self, directions: Tensor) -> tuple[Tensor, Tensor]:
        """Return A and B such that y A Bᵀ projects Lᵀ y onto the orthonormal `directions`."""
        if self.fisher.ndim == 1:
            return directions * self._root, directions / self._root
        decoder = torch.linalg.solve_triangular(self._root.T, directions, upper=True)
        return multiply_matrices(self._root, directions), decoder


@dataclass
class FisherAccumulator:
    """The Gram matrix of reweighted gradients, and the fourth moment that estimates its noise."""

    gram: Tensor
    fourth_moment: Tensor

    @classmethod
    def create_like(cls, outputs: Tensor) -> "FisherAccumulator":
        """Return an empty accumulator with the length, dtype and device of the vector `outputs`."""
        return cls(outputs.new_zeros(len(outputs), len(outputs)), outputs.new_zeros(()))

    def add_gradients(self, gradients: Tensor, energy: Tensor, row_count: float) -> None:
        """Add about `row_count` rows of `gradients`, sampled by their squared norms `energy`."""
        weights = energy**_FISHER.row_weight_exponent
        probability = (weights * row_count / weights.sum().clamp_min(1e-30)).clamp_max(1)
        indices = (torch.rand(len(probability)).to(probability) < probability).nonzero()[:, 0]
        weights = weights[indices] / probability[indices]
        scales = (weights / energy[indices]).sqrt()[:, None]
        add_upper_gram(self.gram, gradients[indices].nan_to_num(0, 0, 0) * scales)
        self.fourth_moment += weights.square().sum()

    def estimate_sensitivity(self, diagonal: Tensor) -> Sensitivity:
        """Return F shrunk towards `diagonal` (Ledoit and Wolf, 2004), with the same trace."""
        gram = mirror_upper(self.gram)
        squares = to_float64(gram).square()
        signal, noise = float(squares.sum() - squares.trace()), float(self.fourth_moment)
        if not signal > noise > 0:
            return Sensitivity(diagonal)
        gram_weight = (1 - _FISHER.min_shrinkage) * (1 - noise / signal)
        fisher = gram / gram.trace() * (gram_weight * diagonal.sum())
        fisher.diagonal().add_(diagonal, alpha=1 - gram_weight)
        return Sensitivity(fisher)
