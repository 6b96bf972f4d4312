"""The goals of a job."""

from dataclasses import asdict, dataclass, field
from typing import Annotated, Any

from pydantic import Field

from prunus.config.quantities import ByteCount, SparsityPattern
from prunus.config.types import NonNegativeFloat, PositiveFraction
from prunus.config.validation import validate_fields


@dataclass(frozen=True)
class Goals:
    """The validated goals. A goal that was not given is None."""

    macs: PositiveFraction | None = field(
        default=None, metadata={"hint": "macs is the fraction to keep, such as 0.5."}
    )
    params: PositiveFraction | None = field(
        default=None, metadata={"hint": "params is the fraction to keep, such as 0.5."}
    )
    size: ByteCount | None = field(
        default=None, metadata={"hint": "size is in bytes; for a fraction, use params."}
    )
    sparsity: Annotated[float, Field(gt=0, lt=1)] | None = field(
        default=None, metadata={"hint": "sparsity is the fraction of zeros, such as 0.9."}
    )
    pattern: SparsityPattern | None = None
    speedup: Annotated[float, Field(ge=1)] | None = field(
        default=None, metadata={"hint": "speedup is a factor, such as 2."}
    )
    max_drop: NonNegativeFloat | None = field(
        default=None, metadata={"hint": "max_drop is in the units of the score."}
    )

    def __post_init__(self) -> None:
        validate_fields(self)

    @property
    def structural(self) -> bool:
        """Whether a goal sets a limit that only the removal of channels can meet."""
        return any(goal is not None for goal in (self.macs, self.params, self.size, self.speedup))

    @property
    def sparse(self) -> bool:
        """Whether a goal sets single weights to zero."""
        return self.sparsity is not None or self.pattern is not None

    @property
    def prunes_channels(self) -> bool:
        """Whether channels are removed. `max_drop` alone asks for the fastest model."""
        return self.structural or not self.sparse

    def to_dict(self) -> dict[str, Any]:
        """Return the goals that were given, by name."""
        return {name: value for name, value in asdict(self).items() if value is not None}
