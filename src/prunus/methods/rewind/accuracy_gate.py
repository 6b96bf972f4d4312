"""The score that each round of rewinding trains to."""

from torch import nn

from prunus.context.context import Context
from prunus.data.batch import take_samples
from prunus.measure.score import Scorer
from prunus.structure.edits import copy_model


class AccuracyGate:
    """Compares models with `dense` on held-out samples. `target` overrides the default score.

    With `max_drop`, the samples are among those that it is checked on.
    """

    def __init__(self, context: Context, dense: nn.Module, target: float | None) -> None:
        self._task, self._evaluator = context.task, context.evaluator
        batches, selection = context.splits.holdout, context.splits.selection
        if selection and selection.task.metric_name == self._task.metric_name:
            batches = take_samples(selection.batches, sum(batch.size for batch in batches))
        self.sample_count = sum(batch.size for batch in batches)
        self._scorer = Scorer(
            self._task, self._evaluator.apply_autocast(copy_model(dense)), batches
        )
        baseline = self._scorer.baseline
        self._allowed_drop = context.evaluator.compute_allowed_drop(baseline, target)
        sign = 1 if self._task.higher_is_better else -1
        self.target_score = baseline - sign * self._allowed_drop

    def is_met(self, model: nn.Module) -> bool:
        """Return whether `model` has the target score."""
        score = self._scorer.compute_score(self._evaluator.apply_autocast(model))
        return self._task.compute_drop(self._scorer.baseline, score) <= self._allowed_drop + 1e-9

    def accepts_model(self, model: nn.Module) -> bool:
        """Return whether `model` may be a result: it has the target score, within `max_drop`."""
        return self.is_met(model) and not self._evaluator.exceeds_max_drop(model)
