"""Conversion between the device and dtype that a job computes in, and those of its result."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from prunus.context.deployer import Deployer, Deployment
from prunus.context.splits import DataSplits
from prunus.data.batch import Batch
from prunus.measure.storage import find_non_persistent_buffers
from prunus.runtimes.deployed import DeployedModel
from prunus.structure.edits import copy_model, get_named_tensors
from prunus.structure.pruning import CompressedModel


@dataclass(frozen=True)
class Placement:
    """The device of a model's weights, and the dtype of its floating-point inputs."""

    device: torch.device
    dtype: torch.dtype

    @classmethod
    def from_model(cls, model: nn.Module) -> Self:
        """Return the placement of the first floating-point tensor of `model`."""
        tensors = list(get_named_tensors(model).values())
        tensor = next((t for t in tensors if t.is_floating_point()), None)
        return cls(tensors[0].device, torch.float32 if tensor is None else tensor.dtype)

    def convert_batch(self, batch: Batch) -> Batch:
        """Return `batch` on this device, with inputs of this dtype. The target keeps its dtype."""
        args, kwargs = tree_map_only(
            Tensor,
            lambda tensor: tensor.to(self.dtype) if tensor.is_floating_point() else tensor,
            (batch.args, batch.kwargs),
        )
        return batch.replace_tree((args, kwargs, batch.target), batch.size).to(self.device)

    def convert_splits(self, splits: DataSplits) -> DataSplits:
        """Return `splits` in this placement. Batches are converted when they are read."""

        def convert(batches: list[Batch]) -> Any:
            return _ConvertedSequence(batches, self)

        selection = splits.selection
        return replace(
            splits,
            train=convert(splits.train),
            holdout=convert(splits.holdout),
            example=self.convert_batch(splits.example),
            selection=selection and replace(selection, batches=convert(selection.batches)),
        )


@dataclass(frozen=True, eq=False)
class ConvertedBatches:
    """A re-iterable view of `batches` in `placement`."""

    batches: Any
    placement: Placement

    def __iter__(self) -> Iterator[Batch]:
        return map(self.placement.convert_batch, self.batches)


class _ConvertedSequence(ConvertedBatches, Sequence[Batch]):
    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _ConvertedSequence(self.batches[index], self.placement)
        return self.placement.convert_batch(self.batches[index])


def cast_model(model: nn.Module, dtype: torch.dtype, like: Iterable[nn.Module] = ()) -> nn.Module:
    """Return a copy of `model` in `dtype`. A tensor that is also in `like` gets its dtype there.

    A derived buffer, such as rotary frequencies, is not rounded unless `like` asks for that.
    """
    converted = copy_model(model, share_weights=True)
    derived_names = find_non_persistent_buffers(model)
    dtypes = {name: t.dtype for other in like for name, t in get_named_tensors(other).items()}
    for name, tensor in get_named_tensors(converted).items():
        is_exempt = name in derived_names and dtype.itemsize < tensor.element_size()
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(dtypes.get(name, tensor.dtype if is_exempt else dtype))
    return converted


class ConvertingDeployer(Deployer):
    """A deployer whose candidates are in another placement than its own models.

    `source` is the model that candidates derive from, and `target` is that model as deployed.
    """

    def __init__(self, source: nn.Module, target: nn.Module, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._source_model, self._target_model = source, target

    def deploy_trial(self, compressed: CompressedModel) -> DeployedModel:
        return super().deploy_trial(self._convert_candidate(compressed))

    def deploy_result(self, compressed: CompressedModel) -> Deployment:
        return super().deploy_result(self._convert_candidate(compressed))

    def _convert_candidate(self, compressed: CompressedModel) -> CompressedModel:
        target = self._target_model
        if compressed.model is self._source_model:
            return replace(compressed, model=target)
        placement = Placement.from_model(target)
        model = cast_model(compressed.model, placement.dtype, like=[target])
        return replace(compressed, model=model.to(placement.device))
