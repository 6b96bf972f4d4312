"""Search for a transformers config that describes a model pruned without `uniform=True`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from fractions import Fraction
from itertools import combinations, islice, product
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from prunus.data.batch import Batch
from prunus.serialization.config_depths import find_depth_fields, is_cache_sufficient
from prunus.serialization.config_fields import Changes, ConfigFields, TensorAxis
from prunus.structure.edits import Edits, copy_model, get_edits, get_named_tensors
from prunus.structure.validation import try_compute_outputs

_MAX_TRIAL_COUNT = 32
_MAX_FIELD_COUNT = 8  # of the width fields that change together


class _ShapeRecorder(TorchFunctionMode):
    """Collects the shapes of the tensors that PyTorch functions return."""

    def __init__(self) -> None:
        super().__init__()
        self.shapes: set[torch.Size] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if isinstance(output, torch.Tensor):
            self.shapes.add(output.shape)
        return output


def rebuild_without_edits(model: nn.Module, example: Batch) -> nn.Module | None:
    """Return the model of a changed config that shares the tensors of the pruned `model`.

    Returns None if no config is found whose model gives the same outputs on `example`.
    """
    edits = get_edits(model)
    if edits.biases or edits.factors or edits.wrappers or not _has_equal_layers(model, edits):
        return None
    model = copy_model(model, share_weights=True)
    config = ConfigFields(model)
    config.resolve_default_sizes()
    depths = list(find_depth_fields(config, model)) if edits.drops else []
    depth_changes = {k: v for depth in depths for k, v in depth.compute_changes(model).items()}
    preserves_types = all(depth.preserves_layer_types(model) for depth in depths)
    if not preserves_types or not is_cache_sufficient(config, depths, depth_changes):
        return None
    example = example.to(next(model.parameters()).device)
    with _ShapeRecorder() as reference:
        expected = try_compute_outputs(model, example)
    for changes in islice(_propose_width_changes(config, model, edits), _MAX_TRIAL_COUNT):
        with suppress(Exception):
            rebuilt = config.rebuild_model(model, changes | depth_changes)
            with _ShapeRecorder() as recorder:
                actual = try_compute_outputs(rebuilt, example)
            torch.testing.assert_close(actual, expected, equal_nan=True)
            # Where attention is nearly uniform, the outputs do not reveal a wrong head count.
            if expected and recorder.shapes <= reference.shapes:
                return rebuilt
    return None


def _has_equal_layers(model: nn.Module, edits: Edits) -> bool:
    """Return whether only whole layers are dropped, and equal layers of a stack remain equal."""
    owners = (model.get_submodule(name.rpartition(".")[0]) for name in edits.drops)
    unpruned = {name: (tuple(t.shape),) * 2 for name, t in get_named_tensors(model).items()}
    shapes = defaultdict(set)
    for name, (original, current) in (unpruned | edits.shapes).items():
        shapes[re.sub(r"\.\d+\.", "..", name), original].add(current)
    return all(isinstance(owner, nn.ModuleList) for owner in owners) and all(
        len(current) == 1 for current in shapes.values()
    )


def _propose_width_changes(
    config: ConfigFields, model: nn.Module, edits: Edits
) -> Iterator[Changes]:
    """Yield values for sets of fields that affect exactly the pruned axes, fewest fields first."""
    if not edits.shapes:
        yield {}
        return
    buffers = dict(model.named_buffers(remove_duplicate=False))
    fractions: Mapping[TensorAxis, Fraction] = {
        (name, axis): Fraction(current, original)
        for name, pair in edits.shapes.items()
        for axis, (original, current) in enumerate(zip(*pair, strict=True))
        if current != original and name not in buffers
    }
    dropped = tuple(f"{name}." for name in edits.drops)
    axes, values = {}, {}
    for path, value in config.list_integer_fields().items():
        changed = config.find_changed_axes({path: 2 * value}) or ()
        axes[path] = {axis for axis in changed if not axis[0].startswith(dropped)}
        if axes[path] <= fractions.keys():
            # A field that changes no shape, such as BERT's head count, may follow any axis.
            scaled = {value * fractions[axis] for axis in axes[path] or fractions}
            values[path] = sorted(int(size) for size in scaled if size.denominator == 1)
    paths = [path for path in values if values[path]]
    for count in range(_MAX_FIELD_COUNT + 1):
        for subset in combinations(paths, count):
            if set().union(*(axes[path] for path in subset)) == fractions.keys():
                for sizes in product(*(values[path] for path in subset)):
                    yield dict(zip(subset, sizes, strict=True))
