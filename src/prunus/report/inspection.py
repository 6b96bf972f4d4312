"""The result of `prunus.inspect`: cost per module, and the prunable and pinned widths."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from torch import nn

from prunus.data.batch import Batch
from prunus.measure.latency import measure_interleaved_latencies, measure_module_latencies
from prunus.measure.macs import count_macs
from prunus.measure.size import compute_weight_bytes, count_parameters
from prunus.report.formatting import (
    escape_control_characters,
    format_count,
    format_milliseconds,
    format_table,
)
from prunus.runtimes.generation_request import create_timed_call
from prunus.structure.groups import Pin, PruningGroup

_MAX_TABLE_ROWS, _MAX_INLINE_NAMES = 15, 3


@dataclass(frozen=True)
class ModuleCost:
    """A module's latency, MACs and the size of its own tensors. `kind` is its class name."""

    name: str
    kind: str
    ms: float
    macs: int
    bytes: int


@dataclass(frozen=True)
class PrunableWidth:
    """A pruning group: its unit count and the names of the tensors that it spans."""

    name: str
    units: int
    tensors: list[str]


@dataclass(frozen=True, repr=False)
class Inspection:
    """A model's costs and prunable structure. `repr` shows the largest entries of each list."""

    latency_ms: float
    macs: int
    params: int
    bytes: int
    modules: list[ModuleCost]
    widths: list[PrunableWidth]
    pins: list[Pin]

    def to_dict(self) -> dict[str, Any]:
        """Return all entries as JSON data."""
        return asdict(self)

    def __repr__(self) -> str:
        totals = (
            f"{format_milliseconds(self.latency_ms)}, {format_count(self.macs)} MACs, "
            f"{format_count(self.params)} parameters, {format_count(self.bytes, 'B')}"
        )
        sections = [[totals], self._format_costs(), self._format_widths(), self._format_pins()]
        text = "\n\n".join("\n".join(lines) for lines in sections if lines)
        return escape_control_characters(text)

    def _format_costs(self) -> list[str]:
        if not self.modules:
            return []
        rows = [
            (
                module.name or "(the model)",
                module.kind,
                format_milliseconds(module.ms),
                format_count(module.macs),
                format_count(module.bytes, "B"),
            )
            for module in sorted(self.modules, key=lambda module: -module.ms)
        ]
        largest = sorted(self.modules, key=lambda module: -module.bytes)[:_MAX_INLINE_NAMES]
        sizes = ", ".join(
            f"{module.name} ({format_count(module.bytes, 'B')})" for module in largest
        )
        header = ("Slowest modules", "", "time", "MACs", "size")
        return [*_format_truncated_table(header, rows, "<<>>>"), f"Largest: {sizes}"]

    def _format_widths(self) -> list[str]:
        if not self.widths:
            return ["No width is prunable."]
        rows = [
            (width.name, str(width.units), str(len(width.tensors)))
            for width in sorted(self.widths, key=lambda width: -width.units)
        ]
        return _format_truncated_table(("Prunable", "units", "tensors"), rows, "<>>")

    def _format_pins(self) -> list[str]:
        lines = ["Not prunable"] if self.pins else []
        for reason, pins in group_pins_by_reason(self.pins).items():
            names = ", ".join(f"{pin.module} ({pin.size})" for pin in pins[:_MAX_INLINE_NAMES])
            overflow = _format_overflow(len(pins) - _MAX_INLINE_NAMES)
            lines += [f"  {reason}", f"    {' '.join([names, *overflow])}"]
        return lines


def _format_truncated_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], alignments: str
) -> list[str]:
    lines = format_table([header, *rows[:_MAX_TABLE_ROWS]], alignments)
    return lines + _format_overflow(len(rows) - _MAX_TABLE_ROWS)


def _format_overflow(omitted_count: int) -> list[str]:
    return [f"and {omitted_count} more"] if omitted_count > 0 else []


def group_pins_by_reason(pins: Iterable[Pin]) -> dict[str, list[Pin]]:
    """Return `pins` grouped under "reason (source location)"."""
    groups = defaultdict(list)
    for pin in pins:
        groups[f"{pin.reason} ({pin.where})" if pin.where else pin.reason].append(pin)
    return dict(groups)


def build_inspection(
    model: nn.Module,
    example: Batch,
    *,
    widths: Iterable[PruningGroup],
    pins: Iterable[Pin],
    module_macs: Mapping[str, int],
    threads: int | None = None,
) -> Inspection:
    """Measure `model`, in evaluation mode, on `example` and `threads` threads.

    Returns the measurements together with the `widths`, `pins` and `module_macs` of its analysis.
    """
    module_bytes: dict[str, int] = defaultdict(int)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        module_bytes[name.rpartition(".")[0]] += tensor.nbytes
    names = list(dict.fromkeys([*module_macs, *filter(None, module_bytes)]))
    module_ms = measure_module_latencies(model, example, names, threads=threads)
    (latency,) = measure_interleaved_latencies(
        [create_timed_call(model, example)], threads=threads, seconds=1
    )
    return Inspection(
        latency.median_ms,
        count_macs(model, example),
        count_parameters(model),
        compute_weight_bytes(model),
        [
            ModuleCost(
                name,
                type(model.get_submodule(name)).__name__,
                module_ms[name],
                int(module_macs.get(name, 0)),
                module_bytes[name],
            )
            for name in names
        ],
        [
            PrunableWidth(
                width.name,
                int(width.unit_count),
                sorted({member.tensor for member in width.members}),
            )
            for width in widths
        ],
        list(pins),
    )
