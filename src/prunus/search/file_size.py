"""The budget for a `size` goal when the saved file differs from PyTorch's weights."""

from collections.abc import Sequence

from prunus.allocation.budget import Budget
from prunus.context.context import Context
from prunus.context.record import TIME_BUDGET_OBSTACLE
from prunus.context.weight_only import BIT_LEVELS
from prunus.measure.size import compute_weight_bytes
from prunus.quantization.bit_allocation import DEFAULT_BITS
from prunus.structure.pruning import CompressedModel
from prunus.transforms.pruner import Pruner

_MAX_ATTEMPTS = 6
_MARGIN = 0.97
_MAX_HEADROOM = 1.13  # the ratio of the goal to the file above which less is pruned


def needs_size_correction(context: Context) -> bool:
    """Return whether there is a `size` goal on a file other than PyTorch's float weights."""
    deployer = context.deployer
    return context.config.goals.size is not None and (
        not deployer.runtime.is_eager or deployer.precision in ("int8", "int4")
    )


def estimate_size_limit(context: Context, compressed: CompressedModel, max_bytes: int) -> float:
    """Return the bytes in PyTorch at which the file of `compressed` would have `max_bytes`.

    The file is assumed to shrink in proportion to the weights.
    """
    headroom = max_bytes / context.deployer.deploy_trial(compressed).size_bytes
    return compute_weight_bytes(compressed.model) * headroom * (1 if headroom >= 1 else _MARGIN)


def find_size_budget(
    pruner: Pruner, other_budgets: Sequence[Budget], budget: Budget, max_bytes: int
) -> Budget:
    """Return `budget`, on PyTorch's bytes, rescaled so that the deployed file has `max_bytes`."""
    context, deployer = pruner.context, pruner.context.deployer
    if deployer.precision == "int4":
        budget = _allocate_bits(pruner, other_budgets, budget, max_bytes)
    else:
        limit = estimate_size_limit(context, CompressedModel(context.model), max_bytes)
        budget = Budget(budget.cost, min(limit, budget.total_cost))
    if budget.limit >= budget.total_cost and not other_budgets:
        return budget
    for attempt in range(_MAX_ATTEMPTS):
        pruned, _ = pruner.build_trial_model([*other_budgets, budget])
        headroom = max_bytes / deployer.deploy_trial(pruned).size_bytes
        expired = context.time_budget.sync_expires_within()
        can_grow = attempt < 2 and headroom > _MAX_HEADROOM and budget.limit < budget.total_cost
        if headroom >= 1 and (expired or not can_grow):
            break
        budget = Budget(budget.cost, _MARGIN * headroom * compute_weight_bytes(pruned.model))
        if expired:
            context.record.obstacle = TIME_BUDGET_OBSTACLE
            break
    return budget


def _allocate_bits(
    pruner: Pruner, other_budgets: Sequence[Budget], budget: Budget, max_bytes: int
) -> Budget:
    """Set the bits per weight with the least total error of pruning and rounding in `max_bytes`.

    Return the budget that remains for pruning. A model that fits at the default bits is not pruned.
    """
    deployer = pruner.context.deployer
    weights = deployer.original_weights
    affordable_bits = weights.compute_affordable_bits(max_bytes)

    def build_budget(bits: float) -> Budget:
        fraction = min(max_bytes / weights.estimate_size(bits), 1)
        return Budget(budget.cost, fraction * budget.total_cost)

    def estimate_error(bits: float) -> float:
        candidate = build_budget(bits)
        rounding_error = weights.estimate_error(bits) * candidate.limit / candidate.total_cost
        return rounding_error + pruner.estimate_error([*other_budgets, candidate])

    if affordable_bits < DEFAULT_BITS:
        levels = {max(bits, affordable_bits) for bits in BIT_LEVELS}
        deployer.trial_bits = min(sorted(levels), key=estimate_error)
    return build_budget(deployer.trial_bits)
