"""Sample one layer's regression problem: the pruned model's input rows and their targets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from prunus.calibration.layer_calls import LayerCall, gather_rows
from prunus.calibration.projections import Projection
from prunus.calibration.sequential import ForwardPair
from prunus.execution import ranks
from prunus.execution.seeding import use_seed
from prunus.structure.groups import Indices
from prunus.structure.layers import ChannelScale, DenseLayer
from prunus.structure.pruning import select_indices

_MIN_ROWS = 4


@dataclass
class RegressionProblem:
    """Sampled rows in float32."""

    x: Tensor  # The last column is reserved for the offset.
    target: Tensor  # Without the bias.
    row_weights: Tensor
    slack: Tensor | None  # How much each output can increase before a ReLU passes it.


def sample_regression_problem(
    layer: DenseLayer,
    pairs: Mapping[int, ForwardPair],
    state: Mapping[str, Tensor],
    kept: Indices | None,
    row_count: int,
    first_token_weight: float,
    seed: int,
    kept_inputs: Indices | None = None,
) -> RegressionProblem | None:
    """Return about `row_count` rows of `layer` from all ranks' `pairs`, or None if too few exist.

    `state` holds the pruned model's tensors, and `kept` the layer's kept outputs. Rows are sampled
    with `seed`, and a sequence's first token has the importance `first_token_weight`. A
    teacher-forced layer gets the original's inputs at `kept_inputs`.
    """
    importance = {
        i: _compute_importance(pair, first_token_weight).cpu() for i, pair in pairs.items()
    }
    scale = _solve_sampling_scale(
        torch.cat([torch.zeros(0), *ranks.gather_by_index(importance)]), row_count
    )
    probabilities = {i: (scale * values).clamp_max(1) for i, values in importance.items()}
    sampled = {}
    for batch_index, probability in probabilities.items():
        with use_seed(seed, batch_index):
            sampled[batch_index] = (torch.rand_like(probability) < probability).nonzero()[:, 0]
    counts = ranks.gather_by_index({i: (i, len(indices)) for i, indices in sampled.items()})
    if (total := sum(count for _, count in counts)) < _MIN_ROWS:
        return None
    weight = layer.get_weight_view(state)
    output_count, column_count = layer.get_matrix_shape(state)
    zeros = partial(weight.new_zeros, dtype=torch.float32)
    x, target = zeros(total, layer.group_count * column_count + 1), zeros(total, output_count)
    row_weights = zeros(total)
    slack = torch.zeros_like(target) if layer.relu_scale and layer.group_count == 1 else None
    stop = 0
    for batch_index, count in counts:
        rows = slice(stop, stop := stop + count)
        if batch_index in pairs and count:
            pair, indices = pairs[batch_index], sampled[batch_index]
            row_weights[rows] = (importance[batch_index] / probabilities[batch_index])[indices]
            indices = indices.to(weight.device)
            x[rows, :-1] = _gather_inputs(layer, pair, indices, kept_inputs)
            target[rows], batch_slack = _compute_targets(layer, pair, indices, state, kept)
            if slack is not None and batch_slack is not None:
                slack[rows] = batch_slack
    ranks.reduce_sum(tensor for tensor in (x, target, row_weights, slack) if tensor is not None)
    return RegressionProblem(x, target, row_weights, slack)


def _gather_inputs(
    layer: DenseLayer, pair: ForwardPair, indices: Tensor, kept_inputs: Indices | None
) -> Tensor:
    """Return the input rows of `layer` at `indices`."""
    student_call, teacher_call, _ = _get_suspended_calls(pair)
    if not (isinstance(layer, Projection) and layer.is_teacher_forced):
        return student_call.gather_input_rows(indices)
    rows = teacher_call.gather_input_rows(indices)
    return rows if kept_inputs is None else select_indices(rows, [(1, kept_inputs)])


def _compute_targets(
    layer: DenseLayer,
    pair: ForwardPair,
    indices: Tensor,
    state: Mapping[str, Tensor],
    kept: Indices | None,
) -> tuple[Tensor, Tensor | None]:
    """Return the target outputs of `layer` for the rows at `indices`, and their slack if known."""

    def select_outputs(tensor: Tensor, channel_dim: int) -> Tensor:
        rows = gather_rows(tensor, channel_dim, indices).float()
        return rows if kept is None else select_indices(rows, [(1, kept)])

    student_call, teacher_call, y = _get_suspended_calls(pair)
    outputs = select_outputs(y, teacher_call.channel_dim)
    target = outputs if student_call.bias is None else outputs - student_call.bias
    residual: Tensor | float | None = None if layer.residual else 0.0
    if layer.residual and layer in pair.teacher.residuals and layer in pair.student.residuals:
        channel_dim = layer.residual.channel_dim
        residual = select_outputs(pair.teacher.residuals[layer], channel_dim)
        error = residual - gather_rows(pair.student.residuals[layer], channel_dim, indices)
        inverse = _invert_with_damping(_compute_channel_scale(layer.residual.scales, state))
        target = target.addcmul(error, inverse.to(error))
    if layer.relu_scale and residual is not None and layer.group_count == 1:
        return target, _compute_slack(layer.relu_scale, outputs, residual, state)
    return target, None


def _get_suspended_calls(pair: ForwardPair) -> tuple[LayerCall, LayerCall, Tensor]:
    """Return the student's call, the teacher's call and the teacher's output."""
    student_call, teacher_call, y = (
        pair.student.suspended_call,
        pair.teacher.suspended_call,
        pair.teacher.output,
    )
    assert student_call and teacher_call and y is not None
    return student_call, teacher_call, y


def _compute_channel_scale(gains: Sequence[ChannelScale], state: Mapping[str, Tensor]) -> Tensor:
    scale = torch.ones(())
    for gain in gains:
        scale = scale * gain.constant
        if gain.scale:
            scale = scale * state[gain.scale].float().flatten()
        if gain.variance:
            scale = scale / (state[gain.variance].float() + gain.eps).sqrt()
    return scale


def _invert_with_damping(scale: Tensor) -> Tensor:
    """Return about 1 / `scale`, but about 0 where `scale` is much smaller than its median."""
    return scale / (scale.square() + 0.01 * scale.square().median() + 1e-12)


def _compute_slack(
    norm: ChannelScale, y: Tensor, residual: Tensor | float, state: Mapping[str, Tensor]
) -> Tensor:
    """Return how much `y` can increase while `norm`(`y`) + `residual` stays negative."""
    scale = _compute_channel_scale([norm], state)
    mean, shift = (state[name] if name else 0.0 for name in (norm.mean, norm.shift))
    preactivation = (y - mean) * scale + shift + residual
    return preactivation.clamp_max_(0).mul_(-_invert_with_damping(scale).clamp_min(0))


def _compute_importance(pair: ForwardPair, first_token_weight: float) -> Tensor:
    """Return each row's weight: 0 for padding, `first_token_weight` for a first token, else 1."""
    student_call, teacher_call, y = _get_suspended_calls(pair)
    row_count = y.numel() // y.shape[teacher_call.channel_dim]
    mask = teacher_call.get_row_mask(pair.batch)
    weights = y.new_ones(row_count, dtype=torch.float32) if mask is None else mask.clone()
    if first_token_weight != 1 and y.ndim == 3:
        weights.view(y.shape[:2])[:, 0] *= first_token_weight
    is_aligned = _get_row_shape(student_call) == _get_row_shape(teacher_call)
    return weights if is_aligned else weights.zero_()


def _get_row_shape(call: LayerCall) -> tuple[int, ...]:
    return tuple(call.x.movedim(call.channel_dim, -1).shape[:-1])


def _solve_sampling_scale(importance: Tensor, row_count: int) -> float:
    """Return r such that Σ min(1, r · `importance`) is about `row_count`."""
    scale = row_count / max(float(importance.sum()), 1e-30)
    for _ in range(4):
        scale *= row_count / max(float((scale * importance).clamp_max(1).sum()), 1)
    return min(scale, 1e6)
