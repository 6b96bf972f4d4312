"""The protocol that a method implements."""

from typing import ClassVar, Protocol, runtime_checkable

from prunus.context.context import Context
from prunus.structure.pruning import CompressedModel

CHANNEL_GOALS = frozenset({"macs", "params", "size", "speedup", "max_drop"})
ALL_GOALS = CHANNEL_GOALS | {"sparsity", "pattern"}


@runtime_checkable
class Method(Protocol):
    """A frozen dataclass of settings. It `is_one_shot` if it can run without training."""

    is_one_shot: ClassVar[bool]

    def get_supported_goals(self) -> frozenset[str]:
        """Return the names of the goals that the method accepts with its settings."""
        ...

    def compress_model(self, context: Context) -> CompressedModel:
        """Return a compressed copy of `context.model`, or that model itself if it is unchanged."""
        ...


@runtime_checkable
class OptionalGoalMethod(Method, Protocol):
    """A method whose settings can define a job without a goal. Any other method requires one."""

    def requires_goal(self) -> bool:
        """Return whether the settings leave it to a goal to decide how much is removed."""
        ...
