"""Intercepted forward and backward passes with the task's label-free loss."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from prunus.calibration.autocast import AutocastConfig
from prunus.calibration.checkpointing import disable_checkpointing
from prunus.data.batch import Batch
from prunus.execution.progress import create_progress_bar
from prunus.execution.seeding import use_seed
from prunus.structure.calls import Interceptor
from prunus.structure.edits import copy_model, get_named_tensors
from prunus.structure.model_structure import Structure
from prunus.tasks.task import Task

logger = logging.getLogger(__name__)

_AUTOGRAD_ERROR_PATTERNS = ("require grad", "inplace operation", "derivative", "autograd formula")


class GradientInterceptor(Interceptor):
    """Intercepts the calls that `model` makes to the dense layers of `structure` on `batch`."""

    def __init__(self, model: nn.Module, structure: Structure, batch: Batch) -> None:
        super().__init__(model)
        self.structure, self.batch = structure, batch
        self.layer_indices = {
            site: i for i, layer in enumerate(structure.layers) for site in layer.sites
        }
        self._zero = torch.zeros((), requires_grad=True)

    def attach_gradient_hook(self, tensor: Tensor, hook: Callable[[Tensor], None]) -> Tensor:
        """Return a copy of `tensor` that passes its gradient to `hook`, even after in-place use."""
        copy = tensor + self._zero
        if copy.requires_grad:  # The model may have disabled gradients.
            copy.register_hook(hook)
        return copy


InterceptorT = TypeVar("InterceptorT", bound=GradientInterceptor)


def run_gradient_passes(
    model: nn.Module,
    batches: Sequence[tuple[int, Batch]],
    task: Task,
    autocast: AutocastConfig,
    create_interceptor: Callable[[nn.Module, Batch], InterceptorT],
    *,
    weight_names: Collection[str] = (),
    seed: int = 0,
) -> Iterator[tuple[InterceptorT, dict[str, Tensor]]]:
    """Yield each batch's interceptor after the backward pass, and w ∂L/∂w for `weight_names`.

    `batches` holds (index, batch) pairs. The index and `seed` determine a batch's random numbers,
    whichever rank runs it.
    """
    model = copy_model(model, share_weights=True).requires_grad_(False)
    state = get_named_tensors(model)
    weights = {name: state[name].requires_grad_() for name in weight_names}
    # cuDNN's recurrent kernels have no backward pass in evaluation mode.
    cudnn = not any(isinstance(module, nn.RNNBase) for module in model.modules())
    for index, stored_batch in create_progress_bar(batches, "Measuring"):
        batch = autocast.copy_batch(stored_batch)
        interceptor = create_interceptor(model, batch)
        with torch.enable_grad(), torch.backends.cudnn.flags(enabled=cudnn), use_seed(seed, index):
            with disable_checkpointing(), autocast.autocast_forward(), interceptor:
                output = batch.call_model(model)
            output = autocast.upcast_output(output)
            loss = task.compute_sensitivity_loss(output, batch, torch.default_generator)
            try:
                loss.backward()
            except RuntimeError as error:
                if not any(pattern in str(error) for pattern in _AUTOGRAD_ERROR_PATTERNS):
                    raise
                logger.debug("Batch %d contributes activations but no gradients: %s", index, error)
        # The product of a float16 weight and its gradient can underflow in float16.
        products = {
            name: weight.detach().float() * weight.grad.float()
            for name, weight in weights.items()
            if weight.grad is not None
        }
        yield interceptor, products
        for weight in weights.values():
            weight.grad = None
