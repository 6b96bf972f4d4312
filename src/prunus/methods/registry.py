"""The only mapping from method names to implementations."""

from prunus.config.goals import Goals
from prunus.errors import PrunusError
from prunus.methods.auto import Auto
from prunus.methods.exact_l0.method import ExactL0
from prunus.methods.filter_rank import FilterRank
from prunus.methods.hotspot.method import Hotspot
from prunus.methods.interface import Method, OptionalGoalMethod
from prunus.methods.magnitude import Magnitude
from prunus.methods.rewind.method import Rewind
from prunus.methods.saliency import Saliency

METHODS: dict[str, type[Method]] = {
    "auto": Auto,
    "magnitude": Magnitude,
    "saliency": Saliency,
    "hotspot": Hotspot,
    "rewind": Rewind,
    "filter-rank": FilterRank,
    "exact-l0": ExactL0,
}


def resolve_method(method: str | Method, goals: Goals, *, quantizes: bool = False) -> Method:
    """Return the settings `method`, or the defaults of the method of that name.

    Raises a `PrunusError` if the method does not support `goals`, or if there is no goal and
    neither its settings nor quantization (`quantizes`) define the job.
    """
    settings = METHODS[method]() if isinstance(method, str) and method in METHODS else method
    if isinstance(settings, type) or not isinstance(settings, Method):
        raise PrunusError(
            f"method must be one of {', '.join(METHODS)}, or a settings object such as "
            f"prunus.methods.Saliency(); got {method!r}."
        )
    requires_goal = not isinstance(settings, OptionalGoalMethod) or settings.requires_goal()
    if requires_goal and not (goals.to_dict() or quantizes):
        raise PrunusError(
            "Give a goal: speedup, macs, params, size, sparsity, pattern or max_drop."
        )
    if unsupported := sorted(goals.to_dict().keys() - settings.get_supported_goals()):
        alternatives = [
            f'method="{name}"'
            for name, method_type in METHODS.items()
            if goals.to_dict().keys() <= method_type().get_supported_goals()
        ]
        raise PrunusError(
            f"{type(settings).__name__} does not support the goal {unsupported[0]}. "
            f"Use {' or '.join(alternatives)}."
        )
    return settings
