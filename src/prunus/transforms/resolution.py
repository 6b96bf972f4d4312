"""Find the lower resolutions at which a convolutional network can process its input."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from prunus.data.batch import Batch
from prunus.structure.calls import flatten_tree
from prunus.structure.edits import Edits, create_edited_copy, get_edits
from prunus.structure.sizes import AxisLength, SymbolicSize, iter_leaves
from prunus.structure.trace import ModuleCall, Trace
from prunus.structure.tracing import record_example_trace
from prunus.structure.validation import try_compute_outputs
from prunus.structure.wrappers import ResizeInput, can_wrap


@dataclass(frozen=True)
class _ResolutionConstants:
    min_side: int = 32  # of the input, in pixels
    min_ratio: float = 0.5  # Below this, bilinear interpolation skips pixels.
    min_steps_per_side: int = 8


_RESOLUTION = _ResolutionConstants()
_COORDINATE_OPS = {"arange", "linspace", "meshgrid", "cumsum", "nonzero"}


def find_resolution_options(
    model: nn.Module, batches: Sequence[Batch], example: Batch
) -> list[Edits]:
    """Return edits that resize the image of `example` inside `model`, by descending size.

    The list is empty unless one convolution is the image's only consumer, and no output is spatial.
    Each option keeps the shapes of the outputs on `example` and on a sample of `batches`.
    """
    if not any(isinstance(module, nn.Conv2d) for module in model.modules()):
        return []
    stem = _find_stem(model, record_example_trace(model, example, {}))
    if stem is None:
        return []
    height, width = stem.inputs[0].shape[2:]
    earlier = [w for w in get_edits(model).wrappers if isinstance(w, ResizeInput)]
    options = [
        Edits(wrappers=(ResizeInput(stem.name, (height, width), size),))
        for size in _list_sizes(height, width)
        if all(size[0] * w.original[0] < w.size[0] * height for w in earlier)
    ]
    samples = [example, *(batch.slice_samples(0, 1) for batch in batches[-1:])]

    def compute_shapes(edits: Edits) -> list[list[tuple[int, ...]]]:
        edited = create_edited_copy(model, edits, share_weights=True)
        outputs: list[list[Tensor]] = [try_compute_outputs(edited, batch) for batch in samples]
        return [[tensor.shape for tensor in tensors] for tensors in outputs]

    expected = compute_shapes(Edits())
    options = [option for option in options if compute_shapes(option) == expected]
    if not options:
        return []
    # Here the stem's own code reads the resized image, so any size of the original is read outside.
    resized = create_edited_copy(model, options[0], share_weights=True)
    trace = record_example_trace(resized, example, {})
    stem = _find_stem(resized, trace)
    return options if stem and _is_resizable(trace, stem) else []


def _find_stem(model: nn.Module, trace: Trace) -> ModuleCall | None:
    """Return the first call of a 2-D convolution in `trace`, if it can resize a pooled image."""
    calls = [call for call in trace.calls if isinstance(model.get_submodule(call.name), nn.Conv2d)]
    if not calls or len(calls[0].inputs) != 1 or not can_wrap(model, calls[0].name):
        return None
    stem, image = calls[0], calls[0].inputs[0]
    runs_once = sum(call.name == stem.name for call in calls) == 1
    is_pooled = all(
        max(value.shape[2:], default=1) == 1 and not value.depends_on_selection
        for value in trace.outputs
    )
    return stem if runs_once and is_pooled and image.ndim == 4 and image.dynamic else None


def _list_sizes(height: int, width: int) -> list[tuple[int, int]]:
    """Return smaller sizes of about the same aspect ratio, in multiples of a power of two.

    Layers of stride 2 then halve each side without a remainder, except the last few.
    """
    side = min(height, width)
    if side < _RESOLUTION.min_side:
        return []
    step = 2 ** ((side // _RESOLUTION.min_steps_per_side).bit_length() - 1)
    targets = [n for n in range(step, side, step) if n >= _RESOLUTION.min_ratio * side]
    return [
        (step * round(height * n / side / step), step * round(width * n / side / step))
        for n in reversed(targets)
    ]


def _is_resizable(trace: Trace, stem: ModuleCall) -> bool:
    """Return whether only `stem` reads the image or its size, and no step has coordinates."""
    # The image, and the tensors from which preprocessing computes it.
    images, other_steps = {stem.inputs[0]}, trace.steps[stem.stop :]
    for step in reversed(trace.steps[: stem.start]):
        if images.isdisjoint(step.outputs):
            other_steps.append(step)
        else:
            images.update(value for value in step.inputs if value.dynamic)
    if any(not images.isdisjoint(step.inputs) for step in other_steps):
        return False
    arguments = [(step.args, step.kwargs) for step in other_steps]
    terms = [size.term for size in flatten_tree(arguments, SymbolicSize)]
    terms += [term for left, right, _ in trace.assumptions for term in (left, right)]
    reads_image_size = any(
        isinstance(leaf, AxisLength) and leaf.tensor in images and leaf.dim >= 2
        for term in terms
        for leaf in iter_leaves(term)
    )
    reads_coordinates = any(step.site.op in _COORDINATE_OPS for step in other_steps)
    return not reads_image_size and not reads_coordinates
