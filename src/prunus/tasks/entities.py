"""Token tagging with BIO, IOBES, BMES or BILOU tags, scored by entity F1."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from prunus.tasks.class_metrics import F1Accumulator
from prunus.tasks.classification import OverlapClassification
from prunus.tasks.labels import LabelEncoding
from prunus.tasks.metrics import MetricAccumulator

_PREFIX_TAG = re.compile(r"(?P<role>[BIMESLU])(?:[-_](?P<type>.+))?", re.IGNORECASE)
_SUFFIX_TAG = re.compile(r"(?P<type>.+)[-_](?P<role>[BIMESLU])", re.IGNORECASE)
# The outside tag, and the placeholders that some models have for subwords and special tokens.
_OUTSIDE_TAG = re.compile(r"[O0X]|PAD|\[.+\]|<.+>", re.IGNORECASE)


def parse_entity_tags(names: Sequence[str]) -> list[str] | None:
    """Return the class `names` in the form O, B-PER, I-PER, or None if they are not entity tags."""
    tags = []
    for name in names:
        if match := _PREFIX_TAG.fullmatch(name) or _SUFFIX_TAG.fullmatch(name):
            tags.append(f"{match['role'].upper().replace('M', 'I')}-{match['type'] or ''}")
        elif _OUTSIDE_TAG.fullmatch(name):
            tags.append("O")
        else:
            return None
    return tags if any(tag[0] in "BI" for tag in tags) else None


def extract_entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """Return the type, start and exclusive end of each entity in `tags`.

    As in the CoNLL evaluation, an I tag that continues no entity of its type starts one.
    """
    entities, start, previous = set(), 0, "O"
    for index, tag in enumerate([*tags, "O"]):
        if not (previous[0] in "BI" and tag[0] in "IEL" and tag[2:] == previous[2:]):
            if previous != "O":
                entities.add((previous[2:], start, index))
            start = index
        previous = tag
    return entities


class EntityTagging(OverlapClassification):
    """Micro-averaged F1 of entities whose type and boundaries match. `tags` name the classes."""

    metric_name = "entity F1"

    def __init__(
        self,
        tags: Sequence[str],
        labelled: bool,
        axis: int,
        outputs_probabilities: bool,
        encoding: LabelEncoding,
    ) -> None:
        super().__init__(len(tags), labelled, axis, outputs_probabilities, encoding)
        self._tags = list(tags)
        self._entity_types = sorted({tag[2:] for tag in tags if tag != "O"})
        self.class_names = {i: name or "entity" for i, name in enumerate(self._entity_types)}

    def create_accumulator(self, with_interval: bool) -> MetricAccumulator:
        return F1Accumulator(self._count_entity_matches)

    def _count_entity_matches(self, predictions: Tensor, labels: Tensor) -> Tensor:
        counts = torch.zeros(3, len(labels), len(self._entity_types), dtype=torch.long)
        for sample, sample_labels in enumerate(labels.reshape(predictions.shape)):
            predicted = self._decode_entities(predictions[sample][sample_labels >= 0])
            actual = self._decode_entities(sample_labels[sample_labels >= 0])
            for kind, entities in enumerate((predicted & actual, predicted, actual)):
                for entity_type, _, _ in entities:
                    counts[kind, sample, self._entity_types.index(entity_type)] += 1
        return counts

    def _decode_entities(self, indices: Tensor) -> set[tuple[str, int, int]]:
        return extract_entities([self._tags[i] if i >= 0 else "O" for i in indices.tolist()])
