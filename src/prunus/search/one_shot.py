"""The pipeline of the one-shot methods: prune, refit, sparsify and train."""

from dataclasses import replace

from prunus.config.goals import Goals
from prunus.context.context import Context
from prunus.measure.size import compute_sparsity
from prunus.search.candidates import CandidateBuilder, PrunerFactory, Sparsifier
from prunus.search.history import record_round
from prunus.search.max_drop import MaxDropSearch
from prunus.search.training_schedule import TrainingSchedule
from prunus.search.variants import VariantFinders
from prunus.structure.edits import get_edits
from prunus.structure.pruning import CompressedModel
from prunus.transforms.structured import copy_original

_MIN_PRESERVED_SPARSITY = 0.01  # above the teacher's


def compress_one_shot(
    context: Context,
    create_pruner: PrunerFactory,
    sparsify: Sparsifier,
    finders: VariantFinders | None = None,
) -> CompressedModel:
    """Return the model that `create_pruner` and `sparsify` give for the goals, after recovery.

    It may be pruned from one of the variants of the original that `finders` allow.
    """
    goals = context.config.goals
    if builder := context.shared_state.get(CandidateBuilder):
        builder.set_context(context)
    else:
        builder = CandidateBuilder(context, create_pruner, sparsify, finders or VariantFinders())
        context.shared_state[CandidateBuilder] = builder
    schedule = TrainingSchedule(context) if context.config.trains else None
    if goals.max_drop is not None:
        return MaxDropSearch(builder, schedule, goals.max_drop).find_best_candidate()
    compressed = builder.build_candidate(1.0)
    is_unchanged = not goals.sparse and get_edits(compressed.model) == get_edits(context.model)
    is_quantized = context.deployer.unpruned or context.config.quantizes
    if is_unchanged and is_quantized and context.teacher is context.model:
        return CompressedModel(context.model)  # quantization alone meets the goals
    if schedule:
        schedule.run_round(compressed)
    else:
        record_round(context, compressed.model)
    return compressed


def continue_training(context: Context) -> CompressedModel:
    """Return the model of a job without a goal: trained further if it has a teacher."""
    config = context.config
    if context.teacher is context.model or not config.trains:
        return CompressedModel(context.model)
    sparsity = compute_sparsity(context.model, config.keep)
    if sparsity > compute_sparsity(context.teacher, config.keep) + _MIN_PRESERVED_SPARSITY:
        # Under a sparsity goal, training leaves the zeros in place.
        context = replace(context, config=replace(config, goals=Goals(sparsity=sparsity)))
    compressed = copy_original(context)
    TrainingSchedule(context).run_round(compressed)
    return compressed
