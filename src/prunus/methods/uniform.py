"""The pipeline of the one-shot methods under `uniform=True`."""

from collections.abc import Callable
from functools import partial

from prunus.context.context import Context
from prunus.search.candidates import Sparsifier
from prunus.search.one_shot import compress_one_shot
from prunus.structure.pruning import CompressedModel
from prunus.transforms.pruner import Pruner
from prunus.transforms.uniform import UniformShapes


def compress_uniformly(
    context: Context, create_pruner: Callable[..., Pruner], sparsify: Sparsifier
) -> CompressedModel:
    """Return what `compress_one_shot` does, in a shape that the model's config describes."""
    if not context.config.goals.prunes_channels:
        return compress_one_shot(context, create_pruner, sparsify)
    shapes = context.shared_state.get(UniformShapes) or UniformShapes(context)
    context.shared_state[UniformShapes] = shapes
    compressed = compress_one_shot(context, partial(create_pruner, shapes=shapes), sparsify)
    return shapes.rebuild_model(compressed) if compressed.kept else compressed
