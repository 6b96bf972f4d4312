"""Select the per-channel smoothing scales and the 8-bit range of an activation."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_LEVEL_COUNT = 255


@dataclass(frozen=True)
class _ActivationConfig:
    # A sample's peak in a channel stands for this many clipped elements, as neighbours correlate.
    clipping_weight: float = 16.0
    clipping_ratios: tuple[float, ...] = tuple(0.95**power for power in range(48))
    smoothing_exponents: tuple[float, ...] = (0.0, 0.25, 0.5, 0.75, 1.0)
    # A channel that calibration hardly activated must not be amplified, or new data would clip.
    min_peak_quantile: float = 0.25
    weight_error_fraction: float = 0.25  # of nearest rounding's error, which compensation leaves


_CONFIG = _ActivationConfig()


class ActivationStatistics:
    """The extremes of each sample in each channel of one activation, and its mean squares."""

    def __init__(self) -> None:
        self._extremes: list[Tensor] = []
        self._square_sums: list[Tensor] = []
        self.position_count = 0

    def add_batch(self, values: Tensor) -> None:
        """Add `values` of shape (samples, channels, positions). Non-finite values are ignored."""
        if not values.numel():
            values = torch.zeros(1, values.shape[1], 1)
        if not values.sum().isfinite():
            values = values.nan_to_num(0, 0, 0)
        self._extremes.append(torch.stack([-values.amin(2), values.amax(2)]).clamp_min(0))
        self._square_sums.append(values.square().sum((0, 2)))
        self.position_count += values.shape[0] * values.shape[2]

    def get_extremes(self) -> Tensor:
        """Return the largest negative and positive magnitudes, as (2, samples, channels)."""
        return torch.cat(self._extremes, 1)

    def get_mean_squares(self) -> Tensor:
        """Return the mean square of each channel."""
        return torch.stack(self._square_sums).sum(0) / self.position_count


@dataclass(frozen=True)
class Consumer:
    """A layer's input `statistics` and its `weight`, as (groups, outputs, inputs, kernel size)."""

    statistics: ActivationStatistics
    weight: Tensor


@dataclass(frozen=True)
class Smoothing:
    """The `scales` that divide the channels of an activation.

    `importance` is the squared effect that a unit error in each scaled channel has on the outputs.
    """

    scales: Tensor
    importance: Tensor


def select_smoothing(
    activations: Sequence[ActivationStatistics], consumers: Sequence[Consumer], min_gain: float
) -> Smoothing:
    """Return the channel scales, shared by `activations`, with the least error in `consumers`.

    x Wᵀ = (x / s) (W s)ᵀ moves outliers from the activations to the weights (SmoothQuant, Xiao et
    al. 2023). Here s = peak^α, and α minimizes the predicted error of both, for a rounding error
    of variance step² / 12. Channels that all fill the range clip more on new data, so the
    clipping error is cross-validated on two halves of the samples. The scales are 1 unless they
    reduce the error `min_gain` times.
    """
    extremes = [each.get_extremes() for each in activations]
    importance, weight_terms = torch.zeros(extremes[0].shape[2]), []
    for consumer in consumers:
        weight, mean_squares = consumer.weight, consumer.statistics.get_mean_squares()
        energy = weight.square().sum((1, 3)).flatten()
        # Each layer's error counts relative to its output's power.
        power = (energy * mean_squares).sum().clamp_min(1e-20)
        importance += energy / power
        weight_terms.append((weight.abs().amax(3), mean_squares * weight.shape[3] / power))

    def predict_weight_error(scales: Tensor) -> float:
        error = 0.0
        for magnitude, input_power in weight_terms:
            steps = 2 * (magnitude * scales.view(len(magnitude), 1, -1)).amax(2) / _LEVEL_COUNT
            group_power = (input_power / scales.square()).view(len(magnitude), -1).sum(1)
            error += float(steps.square().sum(1) @ group_power) / 12
        return _CONFIG.weight_error_fraction * error

    def predict_activation_error(exponent: float, fold: int) -> float:
        scales = _compute_scales([each[:, fold::2] for each in extremes], exponent)
        errors = torch.zeros_like(scales)
        for each, statistics in zip(extremes, activations, strict=True):
            scaled = each / scales
            limits = scaled[:, fold::2].amax((1, 2), keepdim=True)
            clipping = (scaled[:, 1 - fold :: 2] - limits).clamp_min(0).square().sum((0, 1))
            errors += (limits.sum() / _LEVEL_COUNT).square() / 12
            errors += clipping * 2 * _CONFIG.clipping_weight / statistics.position_count
        return float(errors @ (importance * scales.square())) / len(activations)

    can_validate = all(each.shape[1] > 1 for each in extremes)
    exponents = _CONFIG.smoothing_exponents if can_validate else (0.0,)
    candidates = [_compute_scales(extremes, exponent) for exponent in exponents]
    errors = [
        sum(predict_activation_error(exponent, fold) for fold in range(1 + can_validate)) / 2
        + predict_weight_error(scales)
        for exponent, scales in zip(exponents, candidates, strict=True)
    ]
    scales = candidates[errors.index(min(errors)) if errors[0] > min_gain * min(errors) else 0]
    return Smoothing(scales, importance * scales.square())


def _compute_scales(extremes: Sequence[Tensor], exponent: float) -> Tensor:
    """Return each channel's peak among the activations' `extremes`, to the power `exponent`."""
    peaks = torch.stack([each.amax((0, 1)) for each in extremes])
    peaks = (peaks / peaks.amax(1, keepdim=True).clamp_min(1e-20)).amax(0)
    peaks = peaks.clamp_min(peaks.quantile(_CONFIG.min_peak_quantile)).clamp_min(1e-4)
    return (peaks / peaks.median()) ** exponent


def select_range(
    statistics: ActivationStatistics, smoothing: Smoothing | None
) -> tuple[float, int]:
    """Return the uint8 step and zero point that minimize rounding error plus clipping error."""
    extremes = statistics.get_extremes()
    importance = torch.ones(extremes.shape[2])
    if smoothing is not None:
        extremes = extremes / smoothing.scales
        # The floor is for channels that another operation, such as a residual addition, reads.
        importance = smoothing.importance + 0.1 * smoothing.importance.mean() + 1e-20
    limits = extremes.amax((1, 2))[:, None] * torch.tensor(_CONFIG.clipping_ratios)
    clipping = torch.stack(
        [
            (extremes - limit[:, None, None]).clamp_min_(0).square_().sum(1) @ importance
            for limit in limits.T
        ],
        dim=1,
    ) * (_CONFIG.clipping_weight / statistics.position_count)
    steps = (limits[0, :, None] + limits[1]) / _LEVEL_COUNT
    errors = clipping[0, :, None] + clipping[1] + steps.square() / 12 * importance.sum()
    lower, upper = divmod(int(errors.argmin()), len(steps))
    step = float(steps[lower, upper]) or 1.0
    return step, round(float(limits[0, lower]) / step)
