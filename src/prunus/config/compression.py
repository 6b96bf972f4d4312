"""The validated arguments of one job."""

import math
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from prunus.config.goals import Goals
from prunus.config.quantities import Seconds
from prunus.config.types import NonNegativeInt, OptimizerFactory, PositiveInt, Precision, Recover
from prunus.config.validation import validate_fields

AUTO_RUNTIME = "auto"


@dataclass(frozen=True)
class CompressionConfig:
    """The goals and the scalar arguments of `prunus.compress`, which documents each field."""

    goals: Goals
    recover: Recover | None = None
    time_budget: Seconds = 600.0
    steps: NonNegativeInt | None = None
    optimizer: OptimizerFactory | None = None
    threads: PositiveInt | None = None
    runtime: str = "torch"
    precision: Precision | None = None
    static_shapes: bool = False
    uniform: bool = False
    keep: tuple[str, ...] = ()
    samples: Annotated[int, Field(ge=2)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0

    def __post_init__(self) -> None:
        validate_fields(self)

    def scale_budget(self, fraction: float) -> "CompressionConfig":
        """Return this configuration with `fraction` of its `time_budget` and `steps`."""
        steps = self.steps and math.ceil(fraction * self.steps)
        return replace(self, time_budget=fraction * self.time_budget, steps=steps)

    @property
    def trains(self) -> bool:
        """Whether recovery includes training."""
        return self.recover not in ("none", "refit")

    @property
    def quantizes(self) -> bool:
        """Whether `precision` asks for quantization."""
        return self.precision not in (None, "original")
