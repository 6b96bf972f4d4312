"""Pruned, refitted and sparsified models at any compression level.

The level runs from 0, the original, to 1, the goals, on a logarithmic scale of cost. A candidate
is pruned from the variant of the original that gives the least total error at its level.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from prunus.allocation.budget import Budget, build_budgets
from prunus.allocation.latency_model import LatencyModel
from prunus.context.context import Context
from prunus.search.file_size import find_size_budget, needs_size_correction
from prunus.search.speed import estimate_latency_budget, find_latency_budget, fit_latency_model
from prunus.search.variants import Variant, VariantFinders, VariantSet
from prunus.structure.model_structure import Structure
from prunus.structure.pruning import CompressedModel
from prunus.transforms.masks import interpolate_sparsity
from prunus.transforms.pruner import Pruner
from prunus.transforms.sparse import SparsityTarget
from prunus.transforms.structured import copy_original

PrunerFactory = Callable[[Context, CompressedModel | None], Pruner]
Sparsifier = Callable[[Context, CompressedModel, SparsityTarget], CompressedModel]
# By "macs", "params", "size" or "latency", on the structure of the exact variant.
_Budgets = dict[str, Budget]

_MIN_LATENCY_FRACTION = 1 / 32  # level 1, when max_drop is the only goal


@dataclass(frozen=True)
class _Plan:
    """The `pruner` of `variant`, or of a model that was pruned from it, and its `budgets`."""

    variant: Variant
    pruner: Pruner
    budgets: list[Budget]


class CandidateBuilder:
    """Builds candidates that share one calibration, from the variants that `finders` allow."""

    def __init__(
        self,
        context: Context,
        create_pruner: PrunerFactory,
        sparsify: Sparsifier,
        finders: VariantFinders,
    ) -> None:
        self.context, self._create_pruner, self._sparsify = context, create_pruner, sparsify
        self._goals = goals = context.config.goals
        self.minimizes_latency = goals.to_dict().keys() == {"max_drop"}
        # Variants save no parameters or bytes, and the sparse refit needs the original's rows.
        limits_compute = self.minimizes_latency or goals.macs or goals.speedup
        self.variants = VariantSet(
            context, finders if limits_compute and not goals.sparse else VariantFinders()
        )
        self._pruners: dict[Variant, Pruner] = {}
        self._plans: dict[float, _Plan] = {}
        self._base: tuple[Variant, Pruner] | None = None

    def calibrate_at(self, level: float) -> None:
        """Collect the statistics that all candidates share, with a trial selection at `level`."""
        if self._goals.prunes_channels:
            plan = self._get_plan(level)
            plan.pruner.select_units(plan.budgets)

    def set_context(self, context: Context) -> None:
        """Build for other values of the same goals from now on, with the same calibration."""
        self.context = self.variants.context = context
        for pruner in self._pruners.values():
            pruner.context = context
        self._goals, self._plans, self._base = context.config.goals, {}, None
        vars(self).pop("_goal_budgets", None)

    def set_base(self, base: CompressedModel, level: float) -> None:
        """Prune `base`, the candidate at `level`, from now on, in place of the original."""
        self._base = self._plans[level].variant, self._create_pruner(self.context, base)
        self._plans.clear()

    def build_candidate(self, level: float) -> CompressedModel:
        """Return the untrained candidate at `level`."""
        context, goals = self.context, self._goals
        if goals.prunes_channels:
            plan, refit = self._get_plan(level), context.config.recover != "none"
            candidate, _ = plan.pruner.prune_model(plan.budgets, refit=refit)
        else:
            candidate = copy_original(context)
        if not goals.sparse:
            return candidate
        sparsity = goals.sparsity and interpolate_sparsity(goals.sparsity, level)
        return self._sparsify(context, candidate, SparsityTarget(sparsity, goals.pattern))

    def compute_level(self, variant: Variant) -> float:
        """Return the level of the latency of the unpruned `variant`, if `minimizes_latency`."""
        budget = self._goal_budgets["latency"]
        latency = self.variants.estimate_latency_fraction(variant) * budget.total_cost
        fraction = min(max(budget.compute_fraction(latency), _MIN_LATENCY_FRACTION), 1)
        return math.log(fraction, _MIN_LATENCY_FRACTION)

    def _get_pruner(self, variant: Variant) -> Pruner:
        if variant not in self._pruners:
            pruner = self._create_pruner(self.context, CompressedModel(variant.model))
            if variant is not self.variants.exact:
                pruner.reuse_calibration(self._get_pruner(self.variants.exact))
            self._pruners[variant] = pruner
        return self._pruners[variant]

    @property
    def _structure(self) -> Structure:
        return self._get_pruner(self.variants.exact).structure

    @cached_property
    def _latency_model(self) -> LatencyModel:
        return fit_latency_model(self.context, self._structure)

    def _get_plan(self, level: float) -> _Plan:
        goal_budgets = self._goal_budgets  # this may add the plan of level 1
        if level not in self._plans:
            budgets = {name: budget.interpolate_to(level) for name, budget in goal_budgets.items()}
            self._plans[level] = self._create_plan(budgets)
        return self._plans[level]

    def _create_plan(self, budgets: _Budgets) -> _Plan:
        """Return the plan with the least estimated error within `budgets`."""
        if self._base:
            variant, pruner = self._base
        else:
            variant = self.variants.select_variant(lambda v: self._estimate_error(v, budgets))
            pruner = self._get_pruner(variant)
        limits = self.context.limits.values
        converted = dict(zip(limits, build_budgets(limits, pruner.structure), strict=True))
        converted = {name: replace(b, limit=budgets[name].limit) for name, b in converted.items()}
        if "latency" in budgets:
            limit = budgets["latency"].limit * self._compute_latency_scale(variant)
            budget = self._latency_model.build_budget(pruner.structure)
            converted["latency"] = replace(budget, limit=limit)
        return _Plan(variant, pruner, list(converted.values()))

    def _estimate_error(self, variant: Variant, budgets: _Budgets) -> float:
        """Return the error of pruning the exact variant by as much as `variant` needs."""
        fractions = {"macs": variant.macs_fraction}
        if "latency" in budgets:
            fractions["latency"] = self.variants.estimate_latency_fraction(variant)
        relaxed = [replace(b, limit=b.limit / fractions.get(n, 1)) for n, b in budgets.items()]
        return self._get_pruner(self.variants.exact).estimate_error(relaxed)

    def _compute_latency_scale(self, variant: Variant) -> float:
        """Return the latency model's prediction for `variant` over its measured latency."""
        if variant is self.variants.exact:
            return 1.0
        predicted, exact = (
            self._latency_model.build_budget(structure).total_cost
            for structure in (self._get_pruner(variant).structure, self._structure)
        )
        return predicted / exact / self.variants.estimate_latency_fraction(variant)

    @cached_property
    def _goal_budgets(self) -> _Budgets:
        """The budgets of level 1. Those of `size` and `speedup` are corrected by measurement."""
        context, goals, variants = self.context, self._goals, self.variants
        if self.minimizes_latency:
            budget = self._latency_model.build_budget(self._structure)
            return {"latency": budget.scale_to(_MIN_LATENCY_FRACTION)}
        limits = context.limits.values
        budgets = dict(zip(limits, build_budgets(limits, self._structure), strict=True))
        if goals.speedup is not None:
            budgets["latency"] = estimate_latency_budget(
                self._latency_model.build_budget(self._structure),
                variants.measure_speedup(variants.exact),
                goals.speedup,
            )
        plan = self._create_plan(budgets)
        corrected = plan.budgets[: len(limits)]
        if goals.size and needs_size_correction(context):
            corrected[-1] = find_size_budget(plan.pruner, corrected[:-1], corrected[-1], goals.size)
            budgets["size"] = replace(budgets["size"], limit=corrected[-1].limit)
        if goals.speedup is not None:
            budget = find_latency_budget(
                plan.pruner,
                corrected,
                goals.speedup,
                self._latency_model,
                variants.measure_speedup(plan.variant),
            )
            corrected.append(budget)
            limit = budget.limit / self._compute_latency_scale(plan.variant)
            budgets["latency"] = replace(budgets["latency"], limit=limit)
        self._plans[1.0] = replace(plan, budgets=corrected)
        return budgets
