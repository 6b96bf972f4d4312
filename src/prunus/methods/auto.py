"""The default method: second-order selection, joint allocation, and a closed-form refit."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from prunus.config.validation import validate_fields
from prunus.context.context import Context
from prunus.methods.interface import ALL_GOALS
from prunus.methods.uniform import compress_uniformly
from prunus.search.one_shot import compress_one_shot
from prunus.search.variants import EditFinder, VariantFinders
from prunus.structure.pruning import CompressedModel
from prunus.transforms.dead_computation import find_dead_computation_options
from prunus.transforms.pruner import SecondOrderPruner
from prunus.transforms.resolution import find_resolution_options
from prunus.transforms.sparse import sparsify_second_order
from prunus.transforms.token_merging import find_token_merging_options


@dataclass(frozen=True)
class Auto:
    """Remove what adds the least output error for the cost that it saves.

    factors           whether a wide linear layer may be replaced by two low-rank factors
    resolution        whether the model may resize its input image
    token_merging     whether similar tokens may be merged between blocks
    dead_computation  whether tokens that no output depends on may be skipped
    """

    is_one_shot: ClassVar[bool] = True

    factors: bool = True
    resolution: bool = True
    token_merging: bool = True
    dead_computation: bool = True

    def __post_init__(self) -> None:
        validate_fields(self)

    def get_supported_goals(self) -> frozenset[str]:
        return ALL_GOALS

    def compress_model(self, context: Context) -> CompressedModel:
        config = context.config
        if config.uniform:
            return compress_uniformly(context, SecondOrderPruner, sparsify_second_order)
        # Factors need a refit. They also round twice in int8, and leave few weights to sparsify.
        allows_factors = config.recover != "none" and not (config.quantizes or config.goals.sparse)
        create_pruner = partial(SecondOrderPruner, factors=self.factors and allows_factors)
        approximate: list[EditFinder] = [find_resolution_options] if self.resolution else []
        if self.token_merging:
            approximate.append(find_token_merging_options)
        exact = [find_dead_computation_options] if self.dead_computation else []
        finders = VariantFinders(exact, approximate)
        return compress_one_shot(context, create_pruner, sparsify_second_order, finders)
