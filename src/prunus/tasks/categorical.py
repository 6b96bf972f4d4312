"""The losses of all tasks whose outputs are categorical distributions."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from prunus.data.batch import Batch
from prunus.data.outputs import find_padding_mask, get_main_output
from prunus.errors import PrunusError
from prunus.tasks.losses import sample_noise
from prunus.tasks.task import Task

MIN_LOGIT = -1e4


class CategoricalTask(Task):
    """A task with class logits for each sample, token, frame or pixel."""

    higher_is_better = True
    has_quality_metric = True
    autocast_tolerance = 0.08
    output_weight = 0.05  # Few outputs per sample give noisy gradients.
    temperature = 2.0

    def __init__(self, metric_name: str, labelled: bool) -> None:
        self.metric_name = metric_name
        self.labelled, self.compares_with_original = True, False
        if not labelled:
            self._remove_labels()

    def extract_logits(self, output: Any) -> Tensor:
        """Return the logits in `output`, with the classes on the last axis."""
        return get_main_output(output)

    def extract_labels(self, batch: Batch) -> Tensor:
        """Return the class indices of `batch`, with -100 at positions that have no label."""
        if batch.target is None:
            raise PrunusError("Some batches have labels and others have none.")
        return torch.as_tensor(batch.target)

    def align_logits(self, output: Any, labels: Tensor) -> Tensor:
        """Return the logits in `output` at the positions of `labels`."""
        return self.extract_logits(output)

    def compute_loss(self, output: Any, batch: Batch) -> Tensor:
        if not self.supports_finetuning:
            return super().compute_loss(output, batch)
        labels = self.extract_labels(batch)
        logits = self.align_logits(output, labels).flatten(0, -2)
        total = F.cross_entropy(logits, labels.flatten().long().to(logits.device), reduction="sum")
        return total / (labels >= 0).sum().clamp_min(1)

    def compute_fisher_loss(self, output: Any, batch: Batch, generator: torch.Generator) -> Tensor:
        """Return the negative log-likelihood of labels sampled from the distribution `output`."""
        log_probabilities = self.select_unpadded_logits(output, batch).log_softmax(-1)
        # Inverse transform sampling draws one number per position; `multinomial`, one per class.
        cumulative = log_probabilities.detach().exp().cumsum(-1)
        total = cumulative[:, -1:]
        labels = torch.searchsorted(cumulative, sample_noise(torch.rand, total, generator) * total)
        return -log_probabilities.gather(1, labels.clamp_max(cumulative.shape[1] - 1)).sum()

    def compute_sensitivity_loss(
        self, output: Any, batch: Batch, generator: torch.Generator
    ) -> Tensor:
        """Return the logits of `output` projected on a random unit vector over the likely classes.

        Sampled labels would give a confident model almost no gradient on most samples.
        """
        logits = self.select_unpadded_logits(output, batch).clamp_min(MIN_LOGIT)
        probabilities = (logits.detach() / 2).softmax(-1)
        signs = (sample_noise(torch.rand, probabilities, generator) - 0.5).sign()
        direction = probabilities.sqrt() * signs
        direction = direction - probabilities * direction.sum(1, keepdim=True)
        return (F.normalize(direction, dim=1) * logits).sum()

    def compute_distillation_loss(self, output: Any, teacher_output: Any, batch: Batch) -> Tensor:
        """Return T² KL(teacher ‖ student) at the temperature T (Hinton et al., 2015)."""
        student = self.select_unpadded_logits(output, batch) / self.temperature
        teacher = self.select_unpadded_logits(teacher_output, batch).detach() / self.temperature
        log_probabilities = student.log_softmax(-1).clamp_min(MIN_LOGIT)
        divergence = F.kl_div(log_probabilities, teacher.softmax(-1), reduction="batchmean")
        return divergence * self.temperature**2

    def compute_margins(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return each label's logit minus the largest other logit, and the labels of `batch`."""
        logits = self.extract_logits(output).flatten(0, -2)
        labels = self.extract_labels(batch).flatten().to(logits.device)
        logits, labels = logits[labels >= 0], labels[labels >= 0, None]
        runners_up = logits.scatter(1, labels, -torch.inf).amax(1)
        return logits.gather(1, labels)[:, 0] - runners_up, labels[:, 0]

    def select_unpadded_logits(self, output: Any, batch: Batch) -> Tensor:
        """Return the logits in `output` as (positions, classes), without the padding of `batch`."""
        logits = self.extract_logits(output)
        mask = self.get_token_mask(logits, batch)
        return logits.flatten(0, -2) if mask is None else logits[mask]

    def get_token_mask(self, logits: Tensor, batch: Batch) -> Tensor | None:
        """Return the mask of the unpadded tokens of `batch`, if `logits` are per token."""
        return find_padding_mask(logits.shape, batch) if logits.ndim == 3 else None

    def _remove_labels(self) -> None:
        self.labelled, self.compares_with_original = False, True
        self.metric_name += " against the original"
