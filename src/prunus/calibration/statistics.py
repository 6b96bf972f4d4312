"""The input moments and output sensitivity of each layer."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from torch import Tensor

from prunus.calibration.kernels import solve_cholesky
from prunus.calibration.linear_algebra import compute_cholesky, mirror_upper
from prunus.calibration.sensitivity import FisherAccumulator
from prunus.execution.offload import OffloadedValue
from prunus.structure.model_structure import Structure


@dataclass(frozen=True)
class _CalibrationConfig:
    min_rows: int = 8192
    rows_per_column: int = 16
    # A row's weight is its gradient energy to this power. At 1, a few rows would dominate.
    row_weight_exponent: float = 0.4
    damping_scale: float = 0.1  # times columns / effective rows
    max_gram_width: int = 12288  # 600 MB. The inputs of a wider layer count as uncorrelated.
    max_fisher_width: int = 1024  # A layer with more outputs gets a diagonal Fisher matrix.


CALIBRATION = _CalibrationConfig()


@dataclass
class LayerStatistics:
    """Sums over a layer's rows, each weighted by its gradient energy.

    An error δ in the layer's output costs about Σ_c fisher[c] · mean(δ_c²).
    """

    weight: Tensor  # (outputs, *kernel, input channels)
    shift: Tensor  # Subtracted from every row, to avoid cancellation in the variance.
    gram: Tensor | OffloadedValue[Tensor] | None  # The correlation matrix after `normalize_gram`.
    input_sum: Tensor
    input_square_sum: Tensor
    fisher: Tensor
    position_sums: Tensor  # (gradient energy, row count) by (first token, other tokens)
    fisher_accumulator: FisherAccumulator | None = None
    weight_sum: float = 0.0  # The sum of the row weights.
    weight_square_sum: float = 0.0

    @property
    def mean(self) -> Tensor:
        """The mean of each input."""
        return self.shift + self.input_sum / self.weight_sum

    @property
    def deviation(self) -> Tensor:
        """The standard deviation of each input, regularized to be positive."""
        variance = (
            self.input_square_sum / self.weight_sum - (self.input_sum / self.weight_sum).square()
        )
        variance = variance.clamp_min(0)
        return (variance + 1e-6 * variance.mean() + 1e-20).sqrt()

    @property
    def correlation(self) -> Tensor:
        """The matrix in `gram`, read from disk if it is offloaded."""
        assert self.gram is not None
        return self.gram.read_value() if isinstance(self.gram, OffloadedValue) else self.gram

    def update_gram(self, update: Callable[[Tensor], object]) -> None:
        """Apply the in-place function `update` to `gram`, if there is one."""
        if self.gram is not None:
            update(matrix := self.correlation)
            if isinstance(self.gram, OffloadedValue):
                self.gram.overwrite_value(matrix)

    def normalize_gram(self) -> None:
        """Convert `gram` to the correlation matrix in place. No row can be added afterwards."""
        offset, deviation = self.input_sum / self.weight_sum, self.deviation

        def normalize_matrix(gram: Tensor) -> None:
            mirror_upper(gram).addr_(offset, offset, beta=1 / self.weight_sum, alpha=-1)
            gram.div_(deviation).div_(deviation[:, None])

        self.update_gram(normalize_matrix)

    def compute_damping(self, column_count: int) -> float:
        """Return the damping for `column_count` inputs, whose correlation few rows overestimate."""
        effective_row_count = self.weight_sum**2 / self.weight_square_sum
        return CALIBRATION.damping_scale * column_count / effective_row_count + 1e-3

    def solve_regression(self, kept: Tensor, removed: Tensor, *, intercept: bool = True) -> Tensor:
        """Return the ridge solution B of x[removed] ≈ x[kept] @ B, centered if `intercept`."""
        if self.gram is None or not len(kept):
            return self.input_sum.new_zeros(len(kept), len(removed))
        rows, deviation = self.correlation[kept], self.deviation
        factor = compute_cholesky(rows.index_select(1, kept), self.compute_damping(len(kept)))
        solution = solve_cholesky(factor, rows[:, removed])
        if not intercept:
            # Sherman-Morrison update from the covariance to the uncentered second moment.
            mean = self.mean / deviation
            direction = solve_cholesky(factor, mean[kept, None])
            offset = mean[removed] - mean[kept] @ solution
            solution += direction * offset / (1 + mean[kept] @ direction)
        return solution * deviation[removed] / deviation[kept, None]

    @property
    def first_token_weight(self) -> float:
        """The row weight of a sequence's first token (such as a class token) relative to others."""
        energy, counts = self.position_sums.tolist()
        if not (energy[0] and counts[1]):
            return 1.0
        ratio = energy[0] / counts[0] / max(energy[1] / counts[1], 1e-30)
        return min(max(ratio, 1.0), 1e4) ** CALIBRATION.row_weight_exponent


@dataclass(frozen=True)
class Statistics:
    """The result of calibration. Layers are keyed by their index in `Structure.layers`."""

    layers: dict[int, LayerStatistics] = field(default_factory=dict)  # Only layers that ran.
    saliency: dict[str, Tensor] = field(default_factory=dict)  # Σ (w ∂L/∂w)², by tensor name
    sample_count: int = 0
    first_token_weights: dict[int, float] = field(default_factory=dict)
    # Each unit's normalization rescaling error, by pruning group.
    rescaling_errors: dict[int, Tensor] = field(default_factory=dict)
    fishers: dict[int, Tensor] = field(default_factory=dict)  # Only factorizable layers.

    def select_for_refit(self, structure: Structure) -> "Statistics":
        """Return the subset for the refit, which remeasures the aligned layers of `structure`."""
        unaligned = {
            index: replace(
                stats,
                weight=stats.weight.clone(),
                gram=None if stats.gram is None else stats.correlation,
                fisher_accumulator=None,
            )
            for index, stats in self.layers.items()
            if not structure.layers[index].is_aligned
        }
        return replace(self, layers=unaligned, saliency={})
