"""Validation of the user's model and data, and the one split of the data."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import nn

from prunus.config.compression import CompressionConfig
from prunus.context.splits import DataSplits, SelectionSplit
from prunus.data.batch import Batch
from prunus.data.outputs import collect_tensors, run_model_checked
from prunus.data.reading import (
    MAX_HOLDOUT_SAMPLES,
    BatchReader,
    has_overlapping_splits,
    read_batches,
    sample_splits,
    select_median_example,
)
from prunus.data.unpacking import Unpack
from prunus.errors import PrunusError, summarize_error
from prunus.execution.progress import create_progress_bar
from prunus.pipeline.memory import fit_to_memory
from prunus.pipeline.task_inference import resolve_tasks
from prunus.quantization.int8 import dequantize_model
from prunus.serialization.source_metadata import record_tokenization
from prunus.sources.python_data import encode_text_rows
from prunus.sources.retrieval import unwrap_sentence_model
from prunus.structure.coupling import match_kept_modules
from prunus.structure.edits import copy_model
from prunus.tasks.class_names import assign_class_names
from prunus.tasks.task import Task


@dataclass(frozen=True)
class _SamplingConfig:
    calibration_sample_count: int = 2048
    max_training_sample_count: int = 50_000
    max_training_bytes: int = 2**29
    # Without `val`, this many holdout splits select: telling a drop from noise takes many samples.
    selection_split_count: int = 3
    max_selection_sample_count: int = 3072


_CONFIG = _SamplingConfig()


@dataclass(frozen=True, eq=False)
class PreparedInputs:
    """A job's validated inputs. Only the report reads `scored_batches`."""

    config: CompressionConfig
    model: nn.Module
    task: Task
    splits: DataSplits
    scored_batches: Iterable[Batch]
    scored_source: str
    scoring_task: Task  # differs from `task` if only one of the splits has labels
    notes: Sequence[str]


def prepare_inputs(
    model: nn.Module,
    data: Any,
    config: CompressionConfig,
    *,
    is_one_shot: bool,
    device: torch.device | str | None = None,
    val: Any = None,
    test: Any = None,
    unpack: Unpack | None = None,
    example: Any = None,
    task: Any = None,
    loss: Any = None,
    metric: Any = None,
) -> PreparedInputs:
    """Return the inputs of a job, given the arguments of `prunus.compress`.

    The method `is_one_shot` if it can run without training, which it does if memory is short.
    """
    if is_one_shot and not config.goals.to_dict():  # quantization alone needs no recovery
        config = replace(config, recover="none")
    original = prepare_model(model, device or choose_default_device(model), config.keep)
    batches = read_data(data, original, unpack=unpack, task=task)
    val, test = (
        each if each is None else read_data(each, original, unpack=unpack, task=task)
        for each in (val, test)
    )
    scored, scored_source = (val, "val") if test is None else (test, "test")
    selects = config.goals.max_drop is not None
    holdout_count, max_holdout_size = 1, MAX_HOLDOUT_SAMPLES
    if selects and val is None:
        holdout_count = _CONFIG.selection_split_count
        max_holdout_size = _CONFIG.max_selection_sample_count // holdout_count
    train, held_out = sample_splits(
        batches,
        sample_count=config.samples or _choose_sample_count(batches, config.trains),
        seed=config.seed,
        holdout_count=holdout_count + (scored is None),
        max_holdout_size=max_holdout_size,
    )
    holdout = list({id(batch): batch for batch in chain(*held_out[:holdout_count])}.values())
    if scored is None:
        scored, scored_source = held_out[-1], "a split held out of the data"
    sampled = [*train, *holdout]
    training_task, scoring_task = resolve_tasks(original, sampled, scored, task, loss, metric)
    for each in (training_task, scoring_task):
        assign_class_names(each, [data])
    selection = None
    if selects and val is None:
        selection = SelectionSplit(holdout, training_task, "a selection split of the data")
    elif selects:
        count = _CONFIG.max_selection_sample_count
        val_sample, _ = sample_splits(val, sample_count=count, seed=config.seed, holdout_count=0)
        val_task = scoring_task
        if test is not None:
            val_task, _ = resolve_tasks(original, val_sample, test, task, loss, metric)
        selection = SelectionSplit(val_sample, val_task, "val", is_reported=test is None)
    splits = DataSplits(train, holdout, select_example(original, train, example, unpack), selection)
    _check_finite_inputs(original, sampled)
    record_tokenization(original, train)

    config, notes = fit_to_memory(original, config, is_one_shot=is_one_shot)
    if not scoring_task.has_quality_metric and task is None:
        notes.append(
            "The task could not be inferred, so the score is the relative error of the outputs, "
            'in percent. For a classifier, pass labels or task="classification".'
        )
    if has_overlapping_splits(train, held_out):
        notes.append("The data has too few samples to hold any out, so scores are optimistic.")
    if val is not None and test is not None and not selects:
        notes.append("val was not used: it selects only under max_drop, and test is scored.")
    return PreparedInputs(
        config, original, training_task, splits, scored, scored_source, scoring_task, notes
    )


def read_data(
    data: Any, model: nn.Module, *, unpack: Unpack | None = None, task: Any = None
) -> BatchReader:
    """Return `data` as batches for `model`. Without `unpack`, raw text is tokenized for `task`."""
    if unpack is None:
        data = encode_text_rows(data, model, task if isinstance(task, str) else None)
    return read_batches(data, model, unpack=unpack)


def copy_for_evaluation(model: nn.Module, device: torch.device | str | None = None) -> nn.Module:
    """Return a copy of `model` in evaluation mode on `device`. It shares the weights if it can."""
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise PrunusError(f"model must be an eager torch.nn.Module; got {type(model).__name__}.")
    if hasattr(model, "_orig_mod") or isinstance(model, nn.DataParallel):
        raise PrunusError("Pass the model without its torch.compile or DataParallel wrapper.")
    model = unwrap_sentence_model(model)
    tensors = [*model.parameters(), *model.buffers()]
    if not tensors or any(nn.parameter.is_lazy(t) or t.is_meta for t in tensors):
        raise PrunusError("The model has no weights, or has lazy or meta tensors with no values.")
    copy = copy_model(model, share_weights=True).eval()
    try:
        return copy if device is None else copy.to(device)
    except (AssertionError, RuntimeError, TypeError) as error:
        raise PrunusError(
            f"Cannot move the model to {device!r}: {summarize_error(error)}"
        ) from error


def prepare_model(
    model: nn.Module, device: torch.device | str | None, keep: Sequence[str]
) -> nn.Module:
    """Return a floating-point copy of `model` on `device`, which every `keep` pattern matches."""
    prepared = dequantize_model(copy_for_evaluation(model, device))
    match_kept_modules(prepared, keep)
    return prepared


def choose_default_device(model: nn.Module) -> torch.device | None:
    """Return the GPU if there is one and `model` is on the CPU, and None otherwise."""
    is_on_cpu = isinstance(model, nn.Module) and all(p.is_cpu for p in model.parameters())
    return torch.device("cuda") if is_on_cpu and torch.cuda.is_available() else None


def select_example(
    model: nn.Module, train: list[Batch], example: Any, unpack: Unpack | None
) -> Batch:
    """Return the user's `example` as a batch, or else a typical sample of `train`."""
    if example is None:
        return select_median_example(train, model)
    batch = next(iter(read_data([example], model, unpack=unpack)))
    run_model_checked(model, batch)
    return batch


@contextmanager
def diagnose_data_errors(model: nn.Module, batches: Iterable[Batch]) -> Iterator[None]:
    """If the block fails, raise a `PrunusError` for any of `batches` that `model` rejects.

    Checking every batch in advance would cost a whole pass.
    """
    try:
        yield
    except PrunusError:
        raise
    except Exception:
        for batch in create_progress_bar(batches, "Checking the data"):
            run_model_checked(model, batch)
        raise


def _choose_sample_count(batches: Iterable[Batch], trains: bool) -> int:
    """Return the default of `samples`. Training takes as many as fit in bounded memory."""
    if not trains:
        return _CONFIG.calibration_sample_count
    first = next(iter(batches))
    batch_bytes = sum(t.nbytes for t in collect_tensors((first.args, first.kwargs, first.target)))
    count = _CONFIG.max_training_bytes * first.size // max(batch_bytes, 1)
    return min(max(count, _CONFIG.calibration_sample_count), _CONFIG.max_training_sample_count)


def _check_finite_inputs(model: nn.Module, batches: Iterable[Batch]) -> None:
    """Some models accept missing values, so the output decides whether those are an error."""
    for batch in batches:
        if not all(
            tensor.isfinite().all() for tensor in collect_tensors((batch.args, batch.kwargs))
        ):
            run_model_checked(model, batch)
