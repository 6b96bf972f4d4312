"""A model that executes from a file in another runtime."""

import filecmp
import logging
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prunus.data.batch import Batch
from prunus.errors import PrunusError
from prunus.quantization.int8 import quantize_modules
from prunus.runtimes.comparison import compute_relative_error
from prunus.runtimes.deployed import DeployedModel
from prunus.runtimes.shape_constraints import GUARD_NAME
from prunus.runtimes.signature import (
    InputSignature,
    OutputSignature,
    flatten_outputs,
    split_samples,
)
from prunus.serialization.manifest import Export
from prunus.structure.edits import copy_model

logger = logging.getLogger(__name__)

Feed = dict[str, np.ndarray]

_MAX_SPLIT_ERROR = 1e-3
_PYTORCH_NOTE = "Inputs whose shapes the exported file rejects were scored in PyTorch."
_NO_CACHE_NOTE = "The exported file has no key-value cache, so generate ran in PyTorch."
_DYNAMIC_NOTE = (
    "Inputs of other shapes were scored on the same graph and weights with dynamic axes."
)


class UnsupportedShapeError(PrunusError):
    """An input's shape is outside the range that an exported file accepts."""


@dataclass(frozen=True)
class Session:
    """A loaded file. `input_shapes` has None for each dynamic axis.

    `lowered_dtype` names the 16-bit format, if any, to which the runtime lowers float32 operations.
    """

    input_shapes: dict[str, list[int | None]]
    output_names: list[str]
    run: Callable[[Feed], Sequence[np.ndarray]]
    lowered_dtype: str | None = None

    def compute_outputs(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        """Return the file's outputs on `inputs`, or raise `UnsupportedShapeError`."""
        feed = create_feed(inputs, list(self.input_shapes))
        for name, expected in self.input_shapes.items():
            shape = feed[name].shape
            if any(size not in (None, n) for size, n in zip(expected, shape, strict=False)):
                raise UnsupportedShapeError(f"{name} must have shape {expected}; got {shape}.")
        try:
            return tuple(torch.from_numpy(array) for array in self.run(feed))
        except Exception as error:
            if GUARD_NAME not in str(error):
                raise
            shapes = {name: array.shape for name, array in feed.items()}
            raise UnsupportedShapeError(
                f"The exported file rejects the shapes {shapes}."
            ) from error

    def accepts_inputs(self, inputs: Mapping[str, Tensor]) -> bool:
        """Return whether the shapes of `inputs` are within the file's range."""
        try:
            self.compute_outputs(inputs)
        except UnsupportedShapeError:
            return False
        return True


class TemporaryDirectory:
    """A directory that is deleted, without a warning, when this object is garbage collected."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="prunus-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


def list_files(files: TemporaryDirectory | Sequence[Path]) -> Sequence[Path]:
    """Return the paths of `files`."""
    return sorted(files.path.iterdir()) if isinstance(files, TemporaryDirectory) else files


def link_file(source: Path, target: Path) -> None:
    """Create `target` as a hard link to `source`, or as a copy if the file system has no links."""
    try:
        target.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)


def create_feed(inputs: Mapping[str, Tensor], names: Sequence[str]) -> Feed:
    """Return the `inputs` called `names` as arrays, with floating-point ones in float32."""
    if missing := [name for name in names if name not in inputs]:
        raise PrunusError(
            f"The exported model requires the input {missing[0]!r}, which is missing."
        )
    tensors = {name: inputs[name].detach().cpu().contiguous() for name in names}
    return {n: (t.float() if t.is_floating_point() else t).numpy() for n, t in tensors.items()}


class FileModel(DeployedModel):
    """Runs `session`, which was loaded from `files`, with the call signature of `model`.

    If the file has static shapes, `get_dynamic_model` returns the same graph with dynamic axes.
    """

    is_eager = False

    def __init__(
        self,
        model: nn.Module,
        runtime: str,
        session: Session,
        files: TemporaryDirectory | Sequence[Path],
        layers: Sequence[str] = (),
    ) -> None:
        super().__init__(model, runtime, layers)
        self.session = session
        self._file_owner = files  # keeps a temporary directory alive
        self._files = list_files(files)
        self._inputs = InputSignature(model)
        self._outputs: OutputSignature | None = None
        self._split_outputs: dict[tuple[torch.Size, ...], OutputSignature | None] = {}
        self.get_dynamic_model: Callable[[], FileModel] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            outputs = self.session.compute_outputs(self._inputs.flatten_inputs(args, kwargs))
        except UnsupportedShapeError:
            with torch.no_grad():
                return self._run_unsupported_shape(args, kwargs)
        if self._outputs is None:
            with torch.no_grad():
                self._outputs = OutputSignature(self.model(*args, **kwargs))
        return self._outputs.unflatten_outputs(outputs)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return DeployedModel(self._get_pytorch_model(_NO_CACHE_NOTE)).generate(*args, **kwargs)

    def flatten_batch(self, batch: Batch) -> dict[str, Tensor]:
        """Return the inputs of the exported graph for `batch`."""
        return self._inputs.flatten_inputs(batch.args, batch.kwargs)

    def _run_unsupported_shape(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run the file on one sample at a time if that is equivalent, or else its closest model."""
        if (output := self._run_samples(args, kwargs)) is not None:
            return output
        if self.get_dynamic_model is not None:
            dynamic_model = self.get_dynamic_model()
            output = dynamic_model(*args, **kwargs)
            if _PYTORCH_NOTE in dynamic_model.notes:
                self._add_note(_PYTORCH_NOTE)
            else:
                self._add_note(_DYNAMIC_NOTE)
            return output
        return self._get_pytorch_model(_PYTORCH_NOTE)(*args, **kwargs)

    def _get_pytorch_model(self, note: str) -> nn.Module:
        """Return the closest PyTorch model, for a call that the file cannot run as `note` says."""
        if note not in self.notes:
            logger.warning(note)
        self._add_note(note)
        return self._int8_model if self.int8_layers else self.model

    def _add_note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def _run_samples(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Return the file's outputs on each sample, concatenated, or None if that is invalid."""
        samples = split_samples(args, kwargs)
        try:
            inputs = (self._inputs.flatten_inputs(*sample) for sample in samples)
            file_outputs = [self.session.compute_outputs(each) for each in inputs]
        except UnsupportedShapeError:
            return None
        if not samples or any(output.ndim == 0 for output in file_outputs[0]):
            return None
        if self.get_dynamic_model is not None:
            # The size was rejected by request, not by a branch, so two samples are a valid test.
            args, kwargs = split_samples(args, kwargs, 2)[0]
        shapes = tuple(t.shape for t in self._inputs.flatten_inputs(args, kwargs).values())
        if shapes not in self._split_outputs:
            self._split_outputs[shapes] = self._find_split_outputs(args, kwargs)
        if (signature := self._split_outputs[shapes]) is None:
            return None
        return signature.unflatten_outputs(list(map(torch.cat, zip(*file_outputs, strict=True))))

    def _find_split_outputs(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> OutputSignature | None:
        """Return the signature of PyTorch's output, if it concatenates those of the samples."""
        expected, samples = self.model(*args, **kwargs), split_samples(args, kwargs)
        outputs = (flatten_outputs(self.model(*a, **k)).values() for a, k in samples)
        concatenated = [torch.cat(parts) for parts in zip(*outputs, strict=True)]
        is_equal = compute_relative_error(concatenated, expected) <= _MAX_SPLIT_ERROR
        return OutputSignature(expected) if is_equal else None

    @cached_property
    def _int8_model(self) -> nn.Module:
        return quantize_modules(copy_model(self.model, share_weights=True), self.int8_layers)

    @property
    def size_bytes(self) -> int:
        # Hard links to one file count once.
        return sum(size for _, size in {(s.st_ino, s.st_size) for s in map(Path.stat, self._files)})

    def write_files(self, directory: Path) -> Export:
        for path in self._files:
            original = next(
                other for other in self._files if filecmp.cmp(other, path, shallow=False)
            )
            if original == path:
                shutil.copyfile(path, Path(directory, path.name))
            else:
                link_file(Path(directory, original.name), Path(directory, path.name))
        names = tuple(path.name for path in self._files)
        return Export.model_validate(
            {"runtime": self.runtime, "files": names, "int8_layers": tuple(self.int8_layers)}
        )
