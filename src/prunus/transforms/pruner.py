"""One-shot structured pruning: calibrate once, then prune and refit to any budget."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial
from itertools import chain
from typing import Self

import torch
from torch import Tensor, nn

from prunus.allocation.budget import Budget
from prunus.allocation.solver import (
    ErrorCurve,
    ErrorCurves,
    allocate_budgets,
    estimate_allocation_error,
)
from prunus.allocation.uniform import allocate_uniformly
from prunus.calibration.collection import collect_statistics
from prunus.calibration.statistics import LayerStatistics, Statistics
from prunus.context.calibration_splits import draw_calibration_splits
from prunus.context.context import Context
from prunus.execution import ranks
from prunus.execution.journal import run_step
from prunus.recovery.low_rank import compute_spectra, factorize_layers
from prunus.structure.coupling import match_kept_modules
from prunus.structure.edits import (
    Edits,
    FactorSpec,
    apply_edits,
    copy_model,
    get_edits,
    get_named_tensors,
)
from prunus.structure.factoring import find_factorable_layers
from prunus.structure.groups import Selection
from prunus.structure.layers import DenseLayer
from prunus.structure.pruning import CompressedModel
from prunus.structure.wrappers import MergeTokens
from prunus.transforms.calibration_transfer import transfer_calibration
from prunus.transforms.error_attenuation import attenuate_errors
from prunus.transforms.measured_error import rescale_to_measured_error
from prunus.transforms.obs import (
    compute_error_curves,
    estimate_sensitivities,
    find_dense_consumers,
    find_non_dense_members,
)
from prunus.transforms.structured import (
    ValidationErrors,
    analyze_structure,
    apply_selection,
    refit_pruned,
)
from prunus.transforms.uniform import UniformShapes

logger = logging.getLogger(__name__)

# The fields of `ErrorCurves` as tensors, which the journal can save, and the refit's statistics.
_Calibration = tuple[list[list[Tensor]], dict[str, float], dict[int, Tensor], Statistics]
_JOURNAL_TYPES = (Statistics, LayerStatistics)
_MAX_PRUNING_ATTEMPTS = 3


@dataclass(frozen=True)
class _FactoringConfig:
    max_weight_count: int = 2**28  # the spectra of all layers are in memory at once
    macs_per_weight_and_rank: int = 14
    time_fraction: float = 0.2


_FACTORING = _FactoringConfig()


class Pruner(ABC):
    """Prunes `base`, by default the original. A subclass selects the units to keep.

    With `shapes`, the selection is one of those.
    """

    def __init__(
        self,
        context: Context,
        base: CompressedModel | None = None,
        *,
        shapes: UniformShapes | None = None,
    ) -> None:
        self.context, self._base = context, base or CompressedModel(context.model)
        self._shapes = shapes
        if shapes and self._base.model is context.model:
            structure = shapes.structure
        else:
            model = copy_model(self._base.model, share_weights=True)
            structure = analyze_structure(context, CompressedModel(model))
        self.structure = shapes.restrict_blocks(structure) if shapes else structure
        self.validation_errors: ValidationErrors = {}
        self._splits = draw_calibration_splits(
            context.splits.train,
            context.config,
            partial(context.time_budget.estimate_sample_count, autocast=context.autocast),
            bfloat16=bool(context.autocast.bfloat16_device_type),
        )
        self._opaque_members = find_non_dense_members(self.structure)
        self._refit_statistics: Statistics | None = None

    @abstractmethod
    def select_units(self, budgets: Sequence[Budget]) -> Selection:
        """Return a selection within `budgets` that leaves `validation_errors` unpruned."""

    def estimate_error(self, budgets: Sequence[Budget]) -> float:
        """Return the output error per sample within `budgets`, or infinity if it is unknown."""
        return math.inf

    def reuse_calibration(self, source: Self) -> None:
        """Adopt the calibration of `source`, which prunes another variant of the same weights."""
        self._splits = source._splits

    def prune_model(
        self, budgets: Sequence[Budget], *, refit: bool = False
    ) -> tuple[CompressedModel, Selection]:
        """Return a validated model within `budgets`, with a `refit` if asked, and its selection.

        If a group fails validation, the other groups are pruned further in its place.
        """
        pruned, selection = self._apply_valid_selection(budgets)
        if refit and (pruned.kept or selection.factored):
            self._refit_model(pruned, selection)
        layers = self.structure.layers
        factorize_layers(pruned.model, {layers[i]: rank for i, rank in selection.factored.items()})
        return self._base.compose_with(pruned), selection

    def build_trial_model(self, budgets: Sequence[Budget]) -> tuple[CompressedModel, Selection]:
        """Return what `prune_model` does, but only with the right shapes, to be timed or sized."""
        pruned, selection = self._apply_valid_selection(budgets)
        for index, rank in selection.factored.items():
            _insert_trial_factors(pruned.model, self.structure.layers[index], rank)
        trial = self._base.compose_with(pruned)
        return self._shapes.rebuild_model(trial) if self._shapes else trial, selection

    def _allocate_budgets(
        self, errors: ErrorCurves, budgets: Sequence[Budget], excluded: Container[int | str] = ()
    ) -> Selection:
        if self._shapes is None:
            return allocate_budgets(self.structure, errors, budgets, excluded)
        options = self._shapes.list_options(self.structure, budgets, excluded)
        return allocate_uniformly(self.structure, errors, budgets, options)

    def _apply_valid_selection(
        self, budgets: Sequence[Budget]
    ) -> tuple[CompressedModel, Selection]:
        for _ in range(_MAX_PRUNING_ATTEMPTS):
            selection = self.select_units(budgets)
            pruned, selection, errors = apply_selection(self.context, self.structure, selection)
            if errors.keys() <= self.validation_errors.keys():
                break
            self.validation_errors |= errors
        return pruned, selection

    def _collect_statistics(self, covariance_indices: Container[int]) -> Statistics:
        return collect_statistics(
            self.structure.model,
            self.structure,
            self._splits.ranking,
            self.context.task,
            autocast=self.context.autocast,
            saliency_names={member.tensor for member in chain(*self._opaque_members)},
            covariance_indices=covariance_indices,
            seed=self.context.config.seed,
        )

    def _refit_model(self, pruned: CompressedModel, selection: Selection) -> None:
        structure, splits = self.structure, self._splits
        if self._refit_statistics is None:
            unaligned = [
                index for index, layer in enumerate(structure.layers) if not layer.is_aligned
            ]
            self._refit_statistics = run_step(
                "statistics",
                lambda: self._collect_statistics(unaligned).select_for_refit(structure),
                _JOURNAL_TYPES,
            )
        logger.debug("Refitting on %d samples", sum(batch.size for batch in splits.refit))
        refit_pruned(
            self.context,
            pruned,
            structure,
            selection,
            self._refit_statistics,
            splits.refit,
            splits.refit_multiplier,
        )


@torch.no_grad()
def _insert_trial_factors(model: nn.Module, layer: DenseLayer, rank: int) -> None:
    """Replace `layer` by factors of `rank` that hold slices of its weight, which needs no SVD."""
    state = get_named_tensors(model)
    weight, bias = layer.get_weight_view(state), state.get(f"{layer.module}.bias")
    (outputs, inputs), shape = weight.shape, tuple(state[layer.weight or ""].shape)
    rank = min(rank, inputs, outputs)
    sizes = FactorSpec(shape, inputs, rank, outputs, bias is not None)
    apply_edits(model, Edits(factors={layer.module: sizes}))
    values = {"down.weight": weight[:rank], "up.weight": weight[:, :rank], "up.bias": bias}
    for name, parameter in model.get_submodule(layer.module).named_parameters():
        parameter.copy_(values[name])  # type: ignore[arg-type]


class SecondOrderPruner(Pruner):
    """Selects units, blocks and, with `factors`, ranks for the least predicted output error."""

    def __init__(
        self,
        context: Context,
        base: CompressedModel | None = None,
        *,
        factors: bool = False,
        shapes: UniformShapes | None = None,
    ) -> None:
        super().__init__(context, base, shapes=shapes)
        self._factors = factors
        self._errors: ErrorCurves | None = None

    def select_units(self, budgets: Sequence[Budget]) -> Selection:
        if all(budget.limit >= budget.total_cost for budget in budgets):
            return self.structure.full_selection
        # A dropped block would still merge tokens, so it would save less than its cost.
        wrappers = get_edits(self.structure.model).wrappers
        excluded = {
            *self.validation_errors,
            *(w.module for w in wrappers if type(w) is MergeTokens),
        }
        return self._allocate_budgets(self._get_errors(budgets), budgets, excluded)

    def estimate_error(self, budgets: Sequence[Budget]) -> float:
        if all(budget.limit >= budget.total_cost for budget in budgets):
            return 0.0
        errors = self._get_errors(budgets)
        assert self._refit_statistics
        error = ranks.run_on_rank_zero(
            partial(estimate_allocation_error, self.structure, errors, budgets)
        )
        return error / self._refit_statistics.sample_count

    def reuse_calibration(self, source: Self) -> None:
        super().reuse_calibration(source)
        if source._errors and source._refit_statistics:
            self._errors, self._refit_statistics = transfer_calibration(
                source.structure, self.structure, source._errors, source._refit_statistics
            ) or (None, None)

    def _get_errors(self, budgets: Sequence[Budget]) -> ErrorCurves:
        """Return the error curves. The first call calibrates them near `budgets`."""
        if self._errors is None:
            calibrate = partial(self._calibrate_errors, budgets)
            curves, drops, factors, self._refit_statistics = run_step(
                "errors", calibrate, _JOURNAL_TYPES
            )
            self._errors = ErrorCurves(
                [ErrorCurve(*(part.numpy() for part in curve)) for curve in curves],
                drops,
                {index: values.numpy() for index, values in factors.items()},
            )
        return self._errors

    def _find_factorable_layers(self) -> list[int]:
        """Return the indices of the layers that may be factored, if memory and time allow."""
        context, structure = self.context, self.structure
        shapes = [structure.state[each.weight].shape for each in structure.layers if each.weight]
        if not self._factors or sum(map(math.prod, shapes)) > _FACTORING.max_weight_count:
            return []
        required_macs = _FACTORING.macs_per_weight_and_rank * sum(
            math.prod(shape) * min(shape) for shape in shapes if len(shape) == 2
        )
        sample_macs = structure.macs.amounts.sum() / context.splits.example.size
        sample_count = context.time_budget.estimate_sample_count(
            _FACTORING.time_fraction, context.autocast
        )
        if required_macs > sample_macs * sample_count:
            return []
        return find_factorable_layers(
            structure, match_kept_modules(context.model, context.config.keep)
        )

    def _calibrate_errors(self, budgets: Sequence[Budget]) -> _Calibration:
        """Return the error curves, rescaled by a trial selection within `budgets`."""
        context, structure, indices = self.context, self.structure, self._find_factorable_layers()
        logger.debug("Ranking on %d samples", sum(batch.size for batch in self._splits.ranking))
        statistics = self._collect_statistics(
            {*chain(*find_dense_consumers(structure).values()), *indices}
        )
        fishers = estimate_sensitivities(statistics)
        curves = ranks.run_on_rank_zero(
            partial(compute_error_curves, structure, statistics, fishers, self._opaque_members)
        )
        spectra = ranks.run_on_rank_zero(partial(compute_spectra, statistics, fishers, indices))
        errors = ErrorCurves(
            curves, {}, {i: each.errors.cpu().numpy() for i, each in spectra.items()}
        )
        errors = rescale_to_measured_error(
            structure,
            statistics,
            errors,
            spectra,
            self._allocate_budgets(errors, budgets),
            self._splits.error_measurement,
            task=context.task,
            autocast=context.autocast,
            seed=context.config.seed + 1,
        )
        if context.config.recover != "none":
            errors = attenuate_errors(structure, errors)
        refit_statistics = statistics.select_for_refit(structure)
        return (
            [list(map(torch.from_numpy, astuple(curve))) for curve in errors.curves],
            dict(errors.drops),
            {index: torch.from_numpy(values) for index, values in errors.factors.items()},
            replace(refit_statistics, fishers={index: fishers[index].fisher for index in spectra}),
        )
