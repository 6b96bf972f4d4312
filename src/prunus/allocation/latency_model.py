"""A model's latency as a function of its group sizes, fitted to the timings of its layers.

With i inputs and o outputs, a layer takes a + b i + c o + d i o at sizes aligned to its kernel. An
unaligned size may be as slow as the next aligned one, so each group also gets a size multiple.
A generative model is priced by its `generate` call, in which a decoder layer runs once per token.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.optimize import nnls

from prunus.allocation.budget import Budget
from prunus.execution.progress import create_progress_bar
from prunus.runtimes.generation_request import AS_IN_EXAMPLE, ModuleCalls
from prunus.runtimes.interface import Geometry
from prunus.runtimes.latency_table import LatencyTable
from prunus.runtimes.registry import get_runtime
from prunus.structure.costs import Cost
from prunus.structure.groups import Selection
from prunus.structure.model_structure import Structure
from prunus.structure.trace import Axes, Axis, TraceStep
from prunus.structure.windows import compute_windows
from prunus.structure.wiring import Product


@dataclass(frozen=True)
class _LatencyConfig:
    max_step: int = 64
    finer_steps: tuple[int, ...] = (32, 16, 8, 4, 1)
    max_unaligned_slowdown: float = 1.06  # relative to the fit
    macs_weight: float = 0.02  # breaks ties where noise hides the cost of a small layer
    # Timing copies a layer nine times, so a larger one is estimated from its MACs.
    max_weight_count: int = 2**26
    pointwise_sizes: tuple[int, int] = (64, 2**17)


_CONFIG = _LatencyConfig()
_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
# Views move no data. Exported models fuse the `_FUSED` operations into the preceding layer.
_VIEWS = frozenset(
    "view reshape flatten unflatten transpose permute t T mT squeeze unsqueeze expand getitem "  # noqa: SIM905
    "split chunk unbind to float type_as detach dropout".split()
)
_FUSED = frozenset({"batch_norm", "relu", "relu6", "hardtanh", "add"})


@dataclass(frozen=True)
class _TimedLayer:
    """Equal calls of a layer. A grouped convolution is timed by varying its number of groups."""

    name: str
    geometry: Geometry
    sizes: tuple[int, int]
    axes: tuple[Axis, Axis]
    groups: int = 1
    call_count: int = 1


@dataclass(frozen=True)
class _LatencyFit:
    sizes: tuple[int, int]  # the inputs and outputs that `terms` are for
    position_count: int  # the pixels or tokens that `terms` are for
    terms: list[float]  # the milliseconds of a, b i, c o and d i o
    trials: dict[int, tuple[float, float]]  # by step: (measured, fitted) time at an unaligned size


@dataclass(frozen=True)
class LayerTimings:
    """The measurements behind a `LatencyModel`. They are plain data, and can be saved as JSON."""

    is_eager: bool
    fits: list[tuple[str, Geometry, _LatencyFit]]  # by layer name
    ms_per_mac: float
    ms_per_call: float
    ms_per_element: float
    calls: ModuleCalls = field(default_factory=dict)  # in `generate`
    ms_per_decoder_mac: float = 0.0  # higher, because one token's products are memory-bound


def measure_layer_timings(
    structure: Structure, table: LatencyTable, calls: ModuleCalls
) -> LayerTimings:
    """Time the layers of `structure` at several widths with `table`, and return their fits."""
    fits, layers, decoder = [], _find_timed_layers(structure, calls), _find_decoder_modules(calls)
    total_ms, macs = np.zeros(2), np.zeros(2)  # outside and inside a decoder
    for step, layer in create_progress_bar(layers, "Timing layers"):
        is_prunable = [bool(structure.units.find_axis_groups(axis)) for axis in layer.axes]
        fits.append((layer.name, layer.geometry, fit := _fit_latency(layer, is_prunable, table)))
        total_ms[int(step.module in decoder)] += layer.call_count * sum(fit.terms)
    for step in dict(layers):
        mac_terms = structure.coupling.wiring.mac_terms[step]
        macs[int(step.module in decoder)] += sum(part.macs for part in mac_terms)
    ms_per_mac, ms_per_decoder_mac = (total_ms / macs.clip(1)).tolist()
    small, large = table.measure_pointwise(_CONFIG.pointwise_sizes)
    return LayerTimings(
        get_runtime(table.bench.runtime).is_eager,
        fits,
        ms_per_mac=ms_per_mac or ms_per_decoder_mac,
        ms_per_call=small,
        ms_per_element=max(large - small, 0) / _CONFIG.pointwise_sizes[1],
        calls=calls,
        ms_per_decoder_mac=ms_per_decoder_mac or ms_per_mac,
    )


def _find_decoder_modules(calls: ModuleCalls) -> set[str]:
    """Return the modules that run more often than the encoder, if there is one."""
    totals = {name: sum(counts.values()) for name, counts in calls.items()}
    encoder_count = min(totals.values(), default=0)
    return {name for name, total in totals.items() if total > encoder_count}


class LatencyModel:
    """Fitted on one structure, and valid for any pruned version or variant of it.

    `source` is the table to time `structure` with, or earlier timings. `calls` are those of a
    generative model's modules, from `count_module_calls`.
    """

    def __init__(
        self,
        structure: Structure,
        source: LatencyTable | LayerTimings,
        calls: ModuleCalls | None = None,
    ) -> None:
        if not isinstance(source, LayerTimings):
            source = measure_layer_timings(structure, source, calls or {})
        self.timings = source
        self._fits = {(name, geometry): fit for name, geometry, fit in source.fits}

    def build_budget(self, structure: Structure) -> Budget:
        """Return a budget whose limit is the predicted latency of `structure`."""
        cost = self._build_cost(structure)
        min_kept = tuple(kept[:1] for kept in structure.full_selection.kept)
        blocks = frozenset(block.module for block in structure.blocks)
        min_latency = float(cost.compute_selected_terms(Selection(min_kept, blocks)).sum())
        return Budget(
            cost, float(cost.amounts.sum()), self._select_size_multiples(structure), min_latency
        )

    def _build_cost(self, structure: Structure) -> Cost:
        """Return the cost in milliseconds. Untimed steps are estimated from MACs and size."""
        layers, mac_terms = self._match_fits(structure), structure.coupling.wiring.mac_terms
        timings = self.timings
        terms: list[tuple[str, float, Axes]] = []
        for step, layer, fit in layers:
            (input_axis, output_axis), (i, o) = layer.axes, np.divide(layer.sizes, fit.sizes)
            amounts = layer.call_count * np.multiply(fit.terms, (1, i, o, i * o))
            amounts[1:] *= math.prod(layer.geometry.input_positions) / fit.position_count
            axes = ((), (input_axis,), (output_axis,), (input_axis, output_axis))
            terms += [(step.module, *term) for term in zip(amounts, axes, strict=True)]
        if not self._fits:
            return structure.macs
        timed_steps, decoder = {step for step, *_ in layers}, _find_decoder_modules(timings.calls)
        for step in structure.traces[0].steps:
            call_count = sum(timings.calls.get(step.module, {}).values()) or 1
            ms_per_mac = (
                timings.ms_per_decoder_mac if step.module in decoder else timings.ms_per_mac
            )
            ms_per_mac *= _CONFIG.macs_weight if step in timed_steps else 1
            terms += [
                (step.module, ms_per_mac * part.macs, part.axes) for part in mac_terms.get(step, ())
            ]
            output = next((value for value in step.outputs if value.dynamic), None)
            if step in timed_steps or output is None:
                continue
            moves_data = step.site.op not in _VIEWS and (
                timings.is_eager or step.site.op not in _FUSED
            )
            if moves_data or timings.is_eager:
                terms.append((step.module, call_count * timings.ms_per_call, ()))
            if moves_data:
                size = math.prod(output.shape)
                terms.append((step.module, timings.ms_per_element * size, output.axes))
        return Cost(terms, structure.units)

    def _select_size_multiples(self, structure: Structure) -> list[int]:
        """Return for each group the least multiple of units at which no layer is slowed down."""
        units = structure.units
        totals: list[dict[int, Any]] = [defaultdict(lambda: np.zeros(2)) for _ in units.sizes]
        channels = [1] * len(units.sizes)
        for _, layer, fit in self._match_fits(structure):
            for axis in layer.axes:
                for group in units.find_axis_groups(axis):
                    assert axis is not None
                    channels[group] = units.get_unit_positions(axis, group).shape[1]
                    for step, times in fit.trials.items():
                        totals[group][step] += times
        multiples = []
        for size, per_unit, trials in zip(units.sizes, channels, totals, strict=True):
            step = _compute_max_step(size * per_unit)
            for finer in (each for each in _CONFIG.finer_steps if each < step):
                if trials[finer][0] > _CONFIG.max_unaligned_slowdown * trials[finer][1]:
                    break
                step = finer
            multiples.append(step // math.gcd(step, per_unit))
        return multiples

    def _match_fits(self, structure: Structure) -> list[tuple[TraceStep, _TimedLayer, _LatencyFit]]:
        """Return the layer and fit of each step of `structure` that was timed."""
        fits_by_name = {name: fit for (name, _), fit in self._fits.items()}
        return [
            (step, layer, fit)
            for step, layer in _find_timed_layers(structure, self.timings.calls)
            if (fit := self._fits.get((layer.name, layer.geometry), fits_by_name.get(layer.name)))
        ]


def _compute_max_step(size: int) -> int:
    return min(_CONFIG.max_step, 2 ** max(0, size.bit_length() - 2))


def _fit_latency(layer: _TimedLayer, is_prunable: list[bool], table: LatencyTable) -> _LatencyFit:
    """Return the non-negative least-squares fit of the relative latency of `layer`.

    It is timed at full, half and quarter size, and at the quarter size plus each finer step.
    """
    grouped = layer.groups > 1
    full_sizes = (1, layer.groups) if grouped else layer.sizes
    is_prunable = [is_prunable[0] and not grouped, is_prunable[1]]
    max_steps = [_compute_max_step(size) for size in full_sizes]

    def compute_sizes(fractions: tuple[float, float], offset: int = 0) -> tuple[int, int]:
        input_size, output_size = (
            step * max(1, round(fraction * size / step)) + offset * (offset < step)
            if varies and fraction < 1
            else size
            for size, fraction, step, varies in zip(
                full_sizes, fractions, max_steps, is_prunable, strict=True
            )
        )
        return input_size, output_size

    grid = list(
        dict.fromkeys(map(compute_sizes, [(1, 1), (1, 0.5), (0.5, 1), (0.5, 0.5), (0.25, 0.25)]))
    )
    unaligned = {step: compute_sizes((0.25, 0.25), step) for step in _CONFIG.finer_steps}
    unaligned = {
        step: point for step, point in unaligned.items() if point != compute_sizes((0.25, 0.25))
    }
    points = [*grid, *unaligned.values()]
    inputs, outputs = (size // layer.groups for size in layer.sizes)
    probes = [(inputs * o, outputs * o, o) if grouped else (i, o, 1) for i, o in points]
    times = np.array(table.measure_layer(layer.geometry, probes))
    i, o = np.divide(points, full_sizes).T
    # The column of a fixed axis would duplicate the constant term, so it is zeroed.
    basis = np.stack(
        [np.ones_like(i), i * is_prunable[0], o * is_prunable[1], i * o * all(is_prunable)], 1
    )
    on_grid = slice(len(grid))
    terms = nnls(basis[on_grid] / times[on_grid, None], np.ones(len(grid)))[0]
    trials = zip(times[len(grid) :].tolist(), (basis @ terms)[len(grid) :].tolist(), strict=True)
    return _LatencyFit(
        layer.sizes,
        math.prod(layer.geometry.input_positions),
        terms.tolist(),
        dict(zip(unaligned, trials, strict=True)),
    )


def _find_timed_layers(
    structure: Structure, calls: ModuleCalls
) -> list[tuple[TraceStep, _TimedLayer]]:
    """Return the linear layers and non-transposed convolutions that run on the example."""
    executed = set(structure.traces[0].steps)
    products = (pair for pair in structure.coupling.wiring.products if pair[0] in executed)
    return [
        (step, _resize_layer(layer, row_count, call_count))
        for step, product in products
        for layer in _describe_layer(step, product)
        for row_count, call_count in calls.get(step.module, {AS_IN_EXAMPLE: 1}).items()
    ]


def _resize_layer(layer: _TimedLayer, row_count: int, call_count: int) -> _TimedLayer:
    is_unchanged = row_count == AS_IN_EXAMPLE or layer.geometry.kernel
    geometry = layer.geometry if is_unchanged else Geometry((row_count,))
    return replace(layer, geometry=geometry, call_count=call_count)


def _describe_layer(step: TraceStep, product: Product) -> Iterator[_TimedLayer]:
    x, weight = product.x.shape, product.weight.shape
    name, axes = (
        product.weight.view_of or step.site.anchor,
        (product.input_axis, product.output_axis),
    )
    if not math.prod(x) or math.prod(weight) > _CONFIG.max_weight_count:
        return
    if product.kind in ("linear", "matmul"):
        outputs = weight[product.kind == "matmul"]
        yield _TimedLayer(name, Geometry((math.prod(x[:-1]),)), (x[-1], outputs), axes)
    elif step.site.op in _CONVOLUTIONS and len(x) == len(weight):
        strides, dilations, _, pads = zip(
            *compute_windows(step.args, step.kwargs, weight[2:]), strict=True
        )
        geometry = Geometry((x[0], *x[2:]), weight[2:], strides, tuple(map(max, pads)), dilations)
        yield _TimedLayer(name, geometry, (x[1], weight[0]), axes, groups=x[1] // weight[1])
