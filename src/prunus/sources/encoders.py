"""The encoder interface, and the encoders of image, audio and numeric cells."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from prunus.data.batch import Batch
from prunus.data.decoding import IGNORE_INDEX
from prunus.errors import PrunusError
from prunus.sources.media import read_audio, read_image
from prunus.sources.table import require_number


@dataclass(frozen=True)
class Cells:
    """The selected cells of one row, and what its file contributes to their interpretation."""

    inputs: dict[str, Any]  # Keyed by column.
    label: Any = None
    parse_label: Callable[[Any], Any] = float
    base_directory: Path = Path()

    def get_first_input(self) -> Any:
        """Return the cell of the first input column."""
        return next(iter(self.inputs.values()))

    def parse_target(self) -> Any:
        """Return the parsed label, or None for an unlabelled row."""
        return None if self.label is None else self.parse_label(self.label)


@dataclass
class Sample:
    """One encoded row. `inputs` is a tensor, a list of one tensor, or keyword arguments."""

    inputs: Any
    target: Any = None


class Encoder(ABC):
    """Converts rows to samples, and each window of `window_size` samples to batches."""

    window_size = 16
    max_input_count: ClassVar[int | None] = 1
    optional_names: ClassVar[tuple[str, ...]] = ()  # of input columns whose cells may be empty

    @abstractmethod
    def encode_row(self, cells: Cells) -> Sample:
        """Return the sample for `cells`."""

    def build_batches(self, samples: list[Sample]) -> Iterator[Batch]:
        """Yield the batches for one window of `samples`."""
        inputs = [sample.inputs for sample in samples]
        target = stack_targets(samples)
        if isinstance(inputs[0], dict):
            kwargs = {key: torch.stack([row[key] for row in inputs]) for key in inputs[0]}
            yield Batch((), kwargs, target, len(samples))
        else:
            stacked = inputs[0] if isinstance(inputs[0], list) else torch.stack(inputs)
            yield Batch((stacked,), {}, target, len(samples))


class NumericEncoder(Encoder):
    """Passes the values of the input columns to the model as one unscaled vector."""

    window_size = 64
    max_input_count = None

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def encode_row(self, cells: Cells) -> Sample:
        values = [require_number(cell, f"column {name!r}") for name, cell in cells.inputs.items()]
        return Sample(torch.tensor(values, dtype=self.dtype), cells.parse_target())


class ImageEncoder(Encoder):
    """Applies the model's own `transform` to each image."""

    def __init__(self, transform: Callable[..., Any]) -> None:
        self.transform = transform

    def encode_row(self, cells: Cells) -> Sample:
        image = read_image(cells.get_first_input(), cells.base_directory)
        return Sample(self.transform(image), cells.parse_target())


class DetectionEncoder(ImageEncoder):
    """Encodes images with COCO boxes, at batch size 1 because image sizes differ."""

    window_size = 1

    def encode_row(self, cells: Cells) -> Sample:
        image = read_image(cells.get_first_input(), cells.base_directory)
        inputs, objects = self.transform(image), cells.label
        is_query_based = isinstance(inputs, dict)
        if objects is None:
            return Sample(inputs if is_query_based else [inputs])
        if not isinstance(objects, list):
            raise PrunusError("boxes must come from a COCO JSON file. Pass one, or --no-labels")
        boxes = torch.tensor([list(map(float, item["bbox"])) for item in objects]).reshape(-1, 4)
        corner, size = boxes[:, :2], boxes[:, 2:]
        class_ids = torch.tensor([cells.parse_label(item["category"]) for item in objects]).long()
        target = {"iscrowd": torch.tensor([item.get("iscrowd", 0) for item in objects]).long()}
        if is_query_based:
            boxes = torch.cat([corner + size / 2, size], dim=1) / torch.tensor(image.size * 2)
            return Sample(inputs, target | {"boxes": boxes, "class_labels": class_ids})
        boxes = torch.cat([corner, corner + size], dim=1)
        return Sample([inputs], target | {"boxes": boxes, "labels": class_ids})


class SegmentationEncoder(ImageEncoder):
    """Encodes images with masks of class ids, at batch size 1 because image sizes differ."""

    window_size = 1

    def __init__(self, transform: Callable[..., Any], transforms_mask: bool) -> None:
        super().__init__(transform)
        self.transforms_mask = transforms_mask

    def encode_row(self, cells: Cells) -> Sample:
        if cells.label is None:
            return super().encode_row(cells)
        image = read_image(cells.get_first_input(), cells.base_directory)
        mask = cells.parse_target()
        if not self.transforms_mask:
            return Sample(self.transform(image), np.asarray(mask, dtype=np.int64))
        # A processor may crop the image and renumber the classes (do_reduce_labels).
        inputs = self.transform(image, segmentation_maps=np.array(mask))
        target = inputs.pop("labels")
        return Sample(inputs, target)


class AudioEncoder(Encoder):
    """Encodes audio at batch size 1, because padding changes the output of unmasked models."""

    window_size = 1

    def __init__(self, extractor: Any) -> None:
        self.extractor = extractor

    def encode_row(self, cells: Cells) -> Sample:
        sampling_rate = self.extractor.sampling_rate
        waveform = read_audio(cells.get_first_input(), cells.base_directory, sampling_rate)
        max_length = getattr(self.extractor, "n_samples", len(waveform))
        if cells.label is not None and len(waveform) > max_length:
            raise PrunusError(
                f"the audio exceeds the model's limit of {max_length / sampling_rate:g} s. Split it"
            )
        features = self.extractor(waveform, sampling_rate=sampling_rate, return_tensors="pt")
        inputs = {key: value[0] for key, value in features.items() if key != "attention_mask"}
        return Sample(inputs, cells.parse_target())


def stack_targets(samples: list[Sample], padding_side: str = "right") -> Any:
    """Return the targets of `samples` as one tensor, a list of detection targets, or None."""
    targets = [sample.target for sample in samples]
    if targets[0] is None or isinstance(targets[0], dict):
        return None if targets[0] is None else targets
    tensors = [torch.as_tensor(target) for target in targets]
    if tensors[0].ndim == 1:
        return pad_sequence(tensors, True, IGNORE_INDEX, padding_side)
    return torch.stack(tensors)
