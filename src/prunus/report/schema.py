"""The schema of report.json. Field names are JSON keys, and so are public."""

import json
import math
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any

import numpy as np
import torch
from pydantic_core import to_jsonable_python

from prunus.measure.machine import describe_hardware, get_installed_versions
from prunus.report.formatting import shorten_absolute_paths
from prunus.structure.groups import Pin


@dataclass(frozen=True)
class ModelMeasurements:
    """One model's measurements. The latency bounds are the median's 95% confidence interval."""

    score: float
    latency_ms: float
    macs: int
    params: int
    bytes: int
    sparsity: float = 0.0
    latency_low_ms: float | None = None
    latency_high_ms: float | None = None
    first_token_ms: float | None = None
    tokens_per_second: float | None = None


@dataclass(frozen=True)
class GoalResult:
    """A goal and its formatted outcome: GoalResult("macs", "at most 50%", "49.2%", True)."""

    name: str
    asked: str
    reached: str
    met: bool
    obstacle: str = ""  # why it was missed
    advice: str = ""  # a step that helps


@dataclass(frozen=True)
class ClassScore:
    """One class's score before and after compression. `rows` is its sample count."""

    name: str
    before: float
    after: float
    rows: int


@dataclass(frozen=True)
class Answer:
    """The text that each model generated for `prompt`."""

    prompt: str
    before: str
    after: str


@dataclass(frozen=True)
class ScoreDetails:
    """The metric and its data. `low` to `high` is the paired 95% interval of after - before.

    `source` names the `rows` samples that were scored. `selection_source` names the
    `selection_rows` samples that selected the model, and is None without `max_drop`.
    """

    metric: str
    higher_is_better: bool
    low: float
    high: float
    rows: int
    source: str = "val"
    worst_classes: list[ClassScore] = field(default_factory=list)
    lost_classes: list[str] = field(default_factory=list)  # minority classes that collapsed
    secondary_scores: dict[str, tuple[float, float]] = field(default_factory=dict)  # before, after
    selection_source: str | None = None
    selection_rows: int | None = None
    kl_divergence: float | None = None  # KL(original || result), in nats per token
    answer_kl_divergence: float | None = None  # the same, on the original's generated answers
    implied_drop: float | None = None  # the rise of perplexity that `kl_divergence` implies
    answers: list[Answer] = field(default_factory=list)
    collapse_cause: str = ""

    @property
    def is_scored_on_selection(self) -> bool:
        """Whether the scored samples also selected the model, which biases its score upward."""
        return self.selection_source == self.source


@dataclass(frozen=True)
class HistoryEntry:
    """A round of a method or a candidate of a search, scored on the holdout split."""

    params: int
    macs: int
    sparsity: float = 0.0
    score: float | None = None
    steps: int = 0
    latency_ms: float | None = None
    score_change: float = 0.0  # relative to the original model on the same samples


@dataclass(frozen=True)
class LayerComparison:
    """A layer's output width and eager PyTorch latency. Both are 0 after it is dropped."""

    name: str
    width_before: int
    width_after: int
    ms_before: float
    ms_after: float


@dataclass(frozen=True)
class ScreenedModule:
    """A module that hotspot compared: its latency in the job's runtime, and its L1 norm."""

    name: str
    ms: float
    l1_norm: float
    outcome: str  # such as "not slow" or "pruned, int8"


@dataclass(frozen=True)
class SpeedupFactors:
    """Factors whose product is the speedup over the original model in eager PyTorch."""

    runtime: float
    pruning: float
    precision: float


@dataclass(frozen=True)
class Report:
    """The data behind the text summary, report.html and report.json."""

    model: str
    before: ModelMeasurements
    after: ModelMeasurements
    scoring: ScoreDetails
    goals: list[GoalResult]
    collapsed: bool = False
    runtime: str = "torch"
    precision: str = "original"
    gain: SpeedupFactors | None = None
    history: list[HistoryEntry] = field(default_factory=list)
    layers: list[LayerComparison] = field(default_factory=list)
    pins: list[Pin] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    factored: dict[str, int] = field(default_factory=dict)  # rank by layer name
    edits: list[dict[str, Any]] = field(default_factory=list)  # those that change no weight
    screened_modules: list[ScreenedModule] = field(default_factory=list)
    predicted_for: str | None = None  # the machine of a latency table, if latencies are predicted
    prompt_tokens: int | None = None  # None for audio or an image
    new_tokens: int | None = None  # set if latency is that of `generate`
    task: str = "outputs"
    class_names: list[str] = field(default_factory=list)  # in the order of the model's outputs
    notes: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    seconds: float | None = None
    versions: dict[str, str] = field(default_factory=get_installed_versions)
    hardware: dict[str, str] = field(default_factory=describe_hardware)

    @property
    def has_finite_scores(self) -> bool:
        """Whether both scores are finite, and so can be compared."""
        return math.isfinite(self.before.score) and math.isfinite(self.after.score)

    @property
    def score_interval(self) -> tuple[float, float] | None:
        """The original's score plus each end of the interval of the change, if they are finite."""
        low, high = self.before.score + self.scoring.low, self.before.score + self.scoring.high
        return (low, high) if math.isfinite(low + high) else None

    @property
    def met(self) -> bool:
        """Whether every goal is met, both scores are finite and the model did not collapse."""
        goals_met = all(goal.met for goal in self.goals)
        return goals_met and self.has_finite_scores and not self.collapsed

    def to_dict(self) -> dict[str, Any]:
        """Return strict JSON data: non-finite numbers become None, absolute paths file names."""
        return {"met": self.met, **_convert_to_json(self.shorten_paths())}

    def shorten_paths(self) -> "Report":
        """Return a copy with JSON settings, and with each absolute path reduced to a file name.

        Class labels and answers are left whole: some, such as "/m/09x0r", only resemble paths.
        """
        report = _shorten_nested_paths(replace(self, settings=_convert_to_json(self.settings)))
        scoring = replace(
            report.scoring,
            worst_classes=self.scoring.worst_classes,
            lost_classes=self.scoring.lost_classes,
            answers=self.scoring.answers,
        )
        return replace(report, scoring=scoring, class_names=self.class_names)


def _convert_to_json(value: Any) -> Any:
    serialized = json.dumps(to_jsonable_python(value, fallback=_serialize_setting))
    return json.loads(serialized, parse_constant=lambda _: None)


def _serialize_setting(setting: Any) -> Any:
    if isinstance(setting, np.generic):
        return setting.item()
    if isinstance(setting, torch.device | torch.dtype):
        return str(setting)
    return getattr(setting, "__name__", type(setting).__name__)


def _shorten_nested_paths(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **_shorten_nested_paths(vars(value)))
    if isinstance(value, dict):
        return {key: _shorten_nested_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_shorten_nested_paths(item) for item in value]
    return shorten_absolute_paths(value) if isinstance(value, str) else value
