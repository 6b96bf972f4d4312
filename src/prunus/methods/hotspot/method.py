"""Slow modules with a small L1 norm (CN112613607A)."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import Field, SkipValidation
from torch import nn

from prunus.config.types import Fraction, NonNegativeFloat, PositiveInt
from prunus.config.validation import check_patterns, validate_fields
from prunus.context.context import Context
from prunus.context.record import MAX_DROP_OBSTACLE
from prunus.errors import PrunusError
from prunus.measure.latency import Profiler
from prunus.measure.size import find_prunable_weights, is_layer
from prunus.methods.hotspot.candidates import MAX_LEVEL, HotspotCandidates
from prunus.methods.hotspot.ranking import UnitRanker
from prunus.methods.hotspot.training import ScreenedSchedule, is_inside_scope
from prunus.methods.interface import CHANNEL_GOALS
from prunus.runtimes.module_times import measure_module_times
from prunus.search.channels import ChannelPruner
from prunus.search.history import record_scored_round
from prunus.search.speed import measure_speedup
from prunus.structure.edits import is_inside_modules, qualify_name
from prunus.structure.pruning import CompressedModel
from prunus.transforms.importance import Importance
from prunus.transforms.structured import copy_original

_SCREEN_FRACTIONS = (0.5, 0.75, 1.0)


@dataclass(frozen=True)
class Hotspot:
    """Prune and quantize only the modules that are both slow and small in L1 norm.

    modules     name patterns of the modules to compare; by default the layers with weights
    depth       in place of `modules`, the modules at this depth of the module tree
    times       milliseconds by module, or a saved profile; by default measured in the runtime
    time_above  first screen: the modules slower than this many milliseconds
    slowest     or this many of the slowest; by default the slower half
    l1_below    second screen, among those: the modules whose L1 norm is below this
    lightest    or this many with the least norm; by default half
    l1          whether the norm is the sum or the mean of |w|
    prune       remove filters, selected and refitted as by the default method
    quantize    then store the weights in int8, unless precision="original" is given or a
                speedup is the goal and int8 is no faster
    ratio       fraction of a module's filters that may be removed before a default screen widens
    floor       fraction of each group that is always kept
    importance  a custom score for each weight, to rank the filters of each layer by
    """

    is_one_shot: ClassVar[bool] = False

    modules: Sequence[str] | None = None
    depth: PositiveInt | None = None
    times: SkipValidation[str | Path | Mapping[str, float] | None] = None
    time_above: NonNegativeFloat | None = None
    slowest: PositiveInt | None = None
    l1_below: NonNegativeFloat | None = None
    lightest: PositiveInt | None = None
    l1: Literal["sum", "mean"] = "sum"
    prune: bool = True
    quantize: bool = True
    ratio: Annotated[float, Field(gt=0, lt=1)] = 0.5
    floor: Fraction = 0.1
    importance: Importance | None = None

    def __post_init__(self) -> None:
        validate_fields(self)
        for pair in (("modules", "depth"), ("time_above", "slowest"), ("l1_below", "lightest")):
            if all(getattr(self, name) is not None for name in pair):
                raise PrunusError(f"Hotspot takes either {pair[0]} or {pair[1]}, not both.")
        if not (self.prune or self.quantize):
            raise PrunusError("Hotspot needs prune=True, quantize=True, or both.")

    def get_supported_goals(self) -> frozenset[str]:
        return CHANNEL_GOALS if self.prune else CHANNEL_GOALS - {"macs", "params"}

    def requires_goal(self) -> bool:
        return self.prune

    def compress_model(self, context: Context) -> CompressedModel:
        quantize = self.quantize and context.config.precision != "original"
        if not (self.prune or quantize):
            raise PrunusError('Hotspot(prune=False) only quantizes: omit precision="original".')
        dense = copy_original(context)
        norms = self._compute_norms(dense.model)
        times = self._read_times(context, list(norms))
        candidates, level, fraction = self._select_candidates(
            context, dense, times, norms, quantize
        )
        result = self._compress_modules(context, candidates, level, dense)
        slow = self._select_slow_modules(times, norms, fraction)
        for name, norm in norms.items():
            if name in candidates.modules:
                outcome = _describe_changes(context, result, name)
            else:
                outcome = "norm too large" if name in slow else "not slow"
            context.record.screened_modules.append(
                {"name": name, "ms": times[name], "l1_norm": norm, "outcome": outcome}
            )
        return result

    def _compress_modules(
        self,
        context: Context,
        candidates: HotspotCandidates,
        level: int,
        dense: CompressedModel,
    ) -> CompressedModel:
        """Return the candidate at `level`, or at a lower one if that exceeds `max_drop`."""
        record, unchanged = context.record, CompressedModel(dense.model, quantized_modules=[])
        if not candidates.modules:
            cause = "no module passed both of hotspot's screens"
            record.add_note(f"{cause.capitalize()}, so nothing was changed.", cause)
            return unchanged
        record.add_note(f"These modules passed both screens: {', '.join(candidates.modules)}.")
        schedule = ScreenedSchedule(context, candidates.modules)
        fraction = 1.0 if context.config.goals.max_drop is None else 0.5
        for trial_level in dict.fromkeys([level, level // 2, level // 4, 0]):
            if (pruned := candidates.prune_to(trial_level)) is not dense:
                schedule.run_screened_round(pruned, fraction)
            result = candidates.apply_quantization(pruned)
            if candidates.quantize:
                record_scored_round(context, result.model)
            if not context.evaluator.exceeds_max_drop(result.model):
                if candidates.quantize:
                    _note_float_layers(context, result, candidates.modules)
                return result
            record.obstacle = MAX_DROP_OBSTACLE
        record.add_note("Even the smallest change exceeded max_drop.")
        return unchanged

    def screen_modules(
        self, times: Mapping[str, float], norms: Mapping[str, float], fraction: float = 0.5
    ) -> tuple[str, ...]:
        """Return the modules that pass the screens on `times` and `norms`.

        A screen with no setting passes `fraction` of its modules.
        """
        slow = self._select_slow_modules(times, norms, fraction)
        by_norm = sorted(slow, key=lambda name: norms[name])
        if self.l1_below is not None:
            return tuple(name for name in by_norm if norms[name] < self.l1_below)
        return tuple(by_norm[: self.lightest or math.ceil(fraction * len(by_norm))])

    def _select_slow_modules(
        self, times: Mapping[str, float], names: Iterable[str], fraction: float
    ) -> list[str]:
        slow = sorted(names, key=lambda name: -times[name])
        if self.time_above is not None:
            return [name for name in slow if times[name] > self.time_above]
        return slow[: self.slowest or math.ceil(fraction * len(slow))]

    def _select_candidates(
        self,
        context: Context,
        dense: CompressedModel,
        times: Mapping[str, float],
        norms: Mapping[str, float],
        quantize: bool,
    ) -> tuple[HotspotCandidates, int, float]:
        """Return the candidates, their level, and the fraction that a default screen passes.

        That fraction rises, with a note, until the goals can be met.
        """
        ranker = UnitRanker(context, self.importance) if self.prune else None
        pruner = ChannelPruner(context, self.floor)
        fractions: dict[tuple[str, ...], float] = {}
        for fraction in _SCREEN_FRACTIONS:
            fractions.setdefault(self.screen_modules(times, norms, fraction), fraction)
        screens, config, level = list(fractions), context.config, None
        first_floor = max(self.floor, 1 - self.ratio)
        attempts = [(modules, first_floor) for modules in screens]
        if ranker and quantize and config.goals.speedup and screens[-1]:
            widest = HotspotCandidates(pruner, dense, None, screens[-1], quantize=True)
            speedup = measure_speedup(context, widest.apply_quantization(dense))
            if speedup > 1:
                # int8 costs far less accuracy than pruning, so the screens widen first.
                unpruned = [(modules, 1.0) for modules in screens if speedup > config.goals.speedup]
                attempts = [*unpruned, attempts[-1]]
            elif not (config.goals.size or config.precision):
                quantize = False
                context.record.add_note("The selected modules were no faster in int8.")
        for modules, floor in dict.fromkeys([*attempts, (screens[-1], self.floor)]):
            pruner.floor = floor
            candidates = HotspotCandidates(
                pruner, dense, ranker if floor < 1 else None, modules, quantize=quantize
            )
            if modules and (level := candidates.find_min_level()) is not None:
                break
        if modules != screens[0]:
            context.record.add_note(
                f"The default screens passed {len(screens[0])} of {len(norms)} modules, too "
                f"few for the goal, and were widened to pass {len(modules)}. Screens that you "
                "set, such as slowest and lightest, are never widened."
            )
        return candidates, MAX_LEVEL if level is None else level, fractions[modules]

    def _compute_norms(self, model: nn.Module) -> dict[str, float]:
        """Return the L1 norm of each module of `model` that is compared."""
        modules = {name: m for name, m in model.named_modules() if name or is_layer(m)}
        if self.modules is None:
            names = list(_list_modules(model, "", self.depth or math.inf))
        else:
            check_patterns("modules", self.modules, modules)
            matches = {m for m in modules if any(fnmatchcase(m, p) for p in self.modules)}
            names = [
                name for name in modules if name in matches and not is_inside_modules(name, matches)
            ]
        norms = {}
        for name in names:
            weights = [weight.detach() for weight in find_prunable_weights(modules[name]).values()]
            if count := sum(weight.numel() for weight in weights):
                total = sum(float(weight.float().abs().sum()) for weight in weights)
                norms[name] = total / count if self.l1 == "mean" else total
        return norms

    def _read_times(self, context: Context, names: list[str]) -> Mapping[str, float]:
        if self.times is None:
            original, example = context.deployer.original, context.deployed_example
            return measure_module_times(original, example, names, context.config.threads)
        times = Profiler.load(self.times) if isinstance(self.times, str | Path) else self.times
        if missing := [name for name in names if name not in times]:
            raise PrunusError(f"times has no entry for the module {missing[0]!r}.")
        return times


def _describe_changes(context: Context, result: CompressedModel, module: str) -> str:
    """Return the report's outcome for `module`, which passed both screens."""
    changes = []
    if any(is_inside_scope(tensor, {module}) for tensor in result.kept):
        changes.append("pruned")
    if any(is_inside_scope(f"{layer}.", {module}) for layer in result.quantized_modules or ()):
        # An exporting runtime may still leave a layer in float, and says so in a note.
        changes.append("int8" if context.deployer.original.is_eager else "int8 requested")
    return ", ".join(changes) or "selected, not compressed"


def _note_float_layers(context: Context, result: CompressedModel, modules: Sequence[str]) -> None:
    """Add a note that names the layers within `modules` that `result` could not store in int8."""
    quantized, scopes = set(result.quantized_modules or ()), set(modules)
    if float_layers := [
        name
        for name, module in result.model.named_modules()
        if is_layer(module) and is_inside_scope(f"{name}.", scopes) and name not in quantized
    ]:
        context.record.add_note(
            "These selected layers stay in floating point, because each has no float weight of "
            f"its own or shares one with an unselected module: {', '.join(float_layers)}."
        )


def _list_modules(module: nn.Module, path: str, depth: float) -> Iterator[str]:
    """Yield the modules at `depth`, and layers above it. Containers never run, so they expand."""
    if is_layer(module) or (depth <= 0 and not isinstance(module, nn.ModuleList | nn.ModuleDict)):
        yield path
    else:
        for name, child in module.named_children():
            yield from _list_modules(child, qualify_name(path, name), depth - 1)
