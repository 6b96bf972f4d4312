"""Training that changes only the screened modules and those that lost channels with them."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from torch import Tensor

from prunus.context.context import Context
from prunus.recovery.norms import find_batch_norms
from prunus.recovery.training import TrainingConfig
from prunus.search.training_schedule import TrainingSchedule
from prunus.structure.edits import is_inside_modules
from prunus.structure.pruning import CompressedModel
from prunus.transforms.importance import get_module_name


def is_inside_scope(tensor: str, modules: Collection[str]) -> bool:
    """Return whether the tensor named `tensor` is in one of `modules`, where "" is the root."""
    return "" in modules or is_inside_modules(tensor, modules)


def is_frozen(modules: Collection[str], compressed: CompressedModel, module: str) -> bool:
    """Return whether `module` of `compressed` is outside `modules` and has no pruned tensor."""
    is_resized = module in map(get_module_name, compressed.kept)
    return not (is_resized or is_inside_scope(f"{module}.", modules))


class ScreenedSchedule(TrainingSchedule):
    """Freezes each module that is outside `modules` and has no pruned tensor."""

    def __init__(self, context: Context, modules: Sequence[str]) -> None:
        super().__init__(context, supports_refit=True)
        self._modules = set(modules)

    def run_screened_round(self, compressed: CompressedModel, fraction: float) -> None:
        """Call `run_round`, with the BatchNorm statistics of the frozen modules fixed too."""
        model = compressed.model
        frozen = {m for n, m in model.named_modules() if is_frozen(self._modules, compressed, n)}
        norms = [norm for norm in find_batch_norms(model) if norm in frozen]
        # Training skips such a norm, which in evaluation mode still applies its statistics.
        for norm in norms:
            norm.track_running_stats = False
        self.run_round(compressed, fraction)
        for norm in norms:
            norm.track_running_stats = True

    def build_training_config(
        self, compressed: CompressedModel, masks: dict[str, Tensor]
    ) -> TrainingConfig:
        config = super().build_training_config(compressed, masks)
        names = (name for name, _ in compressed.model.named_parameters())
        frozen = {
            name for name in names if is_frozen(self._modules, compressed, get_module_name(name))
        }
        return replace(config, frozen=config.frozen | frozen)
