"""Argument types that several packages share. `validation` enforces their constraints."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field
from torch.optim import Optimizer

Recover = Literal["none", "refit", "distill", "finetune"]
Precision = Literal["original", "int8", "int4", "auto"]
OptimizerFactory = Callable[[list[Any]], Optimizer]

PositiveInt = Annotated[int, Field(ge=1)]
NonNegativeInt = Annotated[int, Field(ge=0)]
PositiveFloat = Annotated[float, Field(gt=0)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
PositiveFraction = Annotated[float, Field(gt=0, le=1)]
