"""Latency on another machine, predicted from a table that was measured there."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt
from torch import nn

from prunus.allocation.latency_model import LatencyModel, LayerTimings
from prunus.errors import wrap_errors
from prunus.structure.model_structure import Structure


class SavedLatencyTable(BaseModel):
    """The latency of one model on one machine: by layer, and end to end at several widths."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    format: Literal[1] = 1
    machine: str
    runtime: str
    precision: Literal["original", "int8"]
    parameter_count: PositiveInt
    original_ms: PositiveFloat  # without quantization
    # Pairs of the sum over `layers` and the measured latency, ascending to the unpruned model.
    end_to_end_ms: Annotated[list[tuple[PositiveFloat, PositiveFloat]], Field(min_length=1)]
    layers: LayerTimings

    def save(self, path: str | Path) -> None:
        """Write the table to `path` as JSON."""
        with wrap_errors(f"Cannot write {path}"):
            Path(path).write_text(self.model_dump_json(), encoding="utf-8")

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Return the table saved at `path`."""
        with wrap_errors(f"Cannot read the latency table {path}"):
            return cls.model_validate_json(Path(path).read_bytes())


class LatencyPredictor:
    """Predicts from `table`, which was measured on `original`. `analyze` traces a model."""

    def __init__(
        self,
        table: SavedLatencyTable,
        original: nn.Module,
        analyze: Callable[[nn.Module], Structure],
    ) -> None:
        self.table, self._analyze = table, analyze
        structure = analyze(original)
        self.latency_model = LatencyModel(structure, table.layers)
        # This differs from 1 if the job's example has another size than the table's.
        self._scale = self._sum_layers(structure) / table.end_to_end_ms[-1][0]
        self.original_ms = self._scale * table.original_ms

    def predict_latency(self, model: nn.Module) -> float:
        """Return the milliseconds of the float `model` in the table's runtime and precision.

        A sum of layers misses fusion and call overhead, so it is mapped to the end-to-end timings.
        """
        sums, measured = zip(*self.table.end_to_end_ms, strict=True)
        total = self._sum_layers(self._analyze(model)) / self._scale
        return self._scale * float(np.interp(total, sums, measured))

    def predict_speedup(self, model: nn.Module) -> float:
        """Return the original's latency over that of `model`."""
        return self.original_ms / self.predict_latency(model)

    def _sum_layers(self, structure: Structure) -> float:
        return self.latency_model.build_budget(structure).total_cost
