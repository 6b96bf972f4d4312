"""Convert the labels of a data file to the class ids of a model."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from prunus.data.decoding import IGNORE_INDEX
from prunus.errors import PrunusError, import_optional
from prunus.serialization.source_metadata import get_model_name
from prunus.sources.models import get_torchvision_weights
from prunus.sources.table import normalize_name, parse_nested, parse_number, require_number

_IMAGENET_CLASS_COUNT = 1000


class ClassMap:
    """Maps labels to ids through the model's class names. Classes are never numbered by sorting.

    `file_names` are the class names that a data file stores with its ids, in its own order.
    """

    def __init__(self, names: Sequence[str], file_names: Sequence[str] = ()) -> None:
        self.names = [name.strip() for name in names]
        self.exact_ids: dict[str, set[int]] = defaultdict(set)
        self.ids: dict[str | float, set[int]] = defaultdict(set)
        for index, name in enumerate(self.names):
            self.exact_ids[name].add(index)
            self.ids[_get_key(name)].add(index)
        full_names = set(self.ids)
        for index, name in enumerate(self.names):
            for synonym in set(map(normalize_name, name.split(","))) - full_names:
                self.ids[synonym].add(index)
        is_translatable = all(len(self._match_name(name)) == 1 for name in file_names)
        self.file_names = file_names if is_translatable else ()
        # With the names "1" to "5", the label 0 shows that the file counts differently.
        numbers = {key: ids for key, ids in self.ids.items() if isinstance(key, float)}
        self.numbers_are_names = any(
            ids != {number} and (0 <= number < len(names) or len(numbers) == len(names))
            for number, ids in numbers.items()
        )

    def get_id(self, label: Any) -> int:
        """Return the class id of `label`: a class name, a WordNet id, an id or a boolean."""
        text, number = str(label).strip(), parse_number(label)
        is_id = number is not None and number.is_integer()
        index = int(number or 0)
        if index == IGNORE_INDEX:
            return IGNORE_INDEX
        if is_id and 0 <= index < len(self.file_names):
            text = self.file_names[index]
        if re.fullmatch(r"n\d{8}", text) and len(self.names) == _IMAGENET_CLASS_COUNT:
            self.ids.setdefault(text, {_load_imagenet_info().label_names().index(text)})
        matches = self._match_name(text) or (self._match_name(str(index)) if is_id else set())
        if len(matches) == 1:
            return min(matches)
        if matches:
            raise PrunusError(f"the label {label!r} matches the classes {sorted(matches)}. Use ids")
        if is_id and not self.numbers_are_names:
            # Task inference decides from all labels whether -1 is a class or is ignored.
            if index < -1 or (self.names and index >= len(self.names)):
                limit = f" to {len(self.names) - 1}" if self.names else " upward"
                raise PrunusError(
                    f"the label {index} is not a class id (0{limit}). List the labels in the "
                    "model's order with --classes, or pass --no-labels"
                )
            return index
        known = ", ".join(self.names[:5] + ["..."] * (len(self.names) > 5)) or "none"
        raise PrunusError(
            f"the label {label!r} is not among the model's class names ({known}). List the labels "
            "in the model's order with --classes, or pass --no-labels"
        )

    def get_id_or_scores(self, label: Any) -> int | list[float]:
        """Return the class id of `label`, or its values if it is a list of one score per class."""
        scores = parse_nested(label)
        if not isinstance(scores, list):
            return self.get_id(label)
        if self.names and len(scores) != len(self.names):
            raise PrunusError(f"expected one label or {len(self.names)} scores; got {label!r:.60}")
        return [require_number(score, "each label") for score in scores]

    def encode_multi_hot(self, label: Any) -> list[float]:
        """Return one indicator per class for the names or ids that `label` lists."""
        items = parse_nested(label)
        if not isinstance(items, list):
            is_single = self._match_name(str(label))
            items = [label] if is_single else re.split("[,;|]", str(label))
        ids = {self.get_id(item) for item in items if item != ""}
        return [float(index in ids) for index in range(len(self.names))]

    def is_score_list(self, label: Any) -> bool:
        """Return whether `label` is a list of one number from 0 to 1 per class."""
        items = parse_nested(label)
        numbers = list(map(parse_number, items)) if isinstance(items, list) else []
        return len(numbers) == len(self.names) and all(
            n is not None and 0 <= n <= 1 for n in numbers
        )

    def _match_name(self, name: str) -> set[int]:
        return self.exact_ids.get(name) or self.ids.get(_get_key(name), set())


def get_class_names(model: Any) -> list[str]:
    """Return the class names that the metadata of `model` lists, in the order of its outputs."""
    if names := getattr(getattr(model, "config", None), "id2label", None):
        return [str(names.get(index, "N/A")) for index in range(max(names) + 1)]
    if weights := get_torchvision_weights(get_model_name(model)):
        return weights.meta.get("categories", [])
    config, class_count = getattr(model, "pretrained_cfg", {}), getattr(model, "num_classes", 0)
    if names := config.get("label_names"):
        return names
    if config and class_count == _IMAGENET_CLASS_COUNT:
        return _load_imagenet_info().label_descriptions(detailed=False)
    return [str(index) for index in range(class_count)]


def _get_key(name: str) -> str | float:
    """Return the lookup key of `name`, which is equal for "1" and "1.0" but not for "-1"."""
    number = None if name.isalpha() else parse_number(name)
    return normalize_name(name) if number is None else number


def _load_imagenet_info() -> Any:
    return import_optional("timm.data", "vision").ImageNetInfo("imagenet-1k")
