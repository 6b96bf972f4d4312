"""Open the command line's --data (files, directories, datasets or a factory) for a model."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from prunus.data.outputs import get_main_output, run_model_checked
from prunus.errors import PrunusError
from prunus.sources.columns import format_columns, get_header_names, select_columns
from prunus.sources.encoders import Encoder, NumericEncoder
from prunus.sources.factories import call_factory, is_factory
from prunus.sources.labels import ClassMap, get_class_names
from prunus.sources.media import read_mask
from prunus.sources.options import DataOptions
from prunus.sources.preprocessing import (
    build_encoder,
    build_target_tokenizer,
    infer_modality,
    select_task,
)
from prunus.sources.resolution import is_dataset_directory, open_tables
from prunus.sources.samples import TableSamples, TableView
from prunus.sources.table import Table, normalize_name, parse_nested, require_number
from prunus.tasks.class_names import has_descriptive_names
from prunus.tasks.libraries import has_transformers_head

logger = logging.getLogger(__name__)

_LABEL_PREVIEW_COUNT = 256
_FACTORY_ADVICE = "For other inputs, build the batches in a function: --data file.py:factory"


def open_data(
    spec: str | Sequence[str], model: nn.Module, options: DataOptions | None = None
) -> Any:
    """Return the `data` or `val` argument of `prunus.compress` that `spec` names for `model`.

    The rows of several specifications, or of the files that a glob matches, are concatenated.
    """
    specs = [spec] if isinstance(spec, str) else list(spec)
    if any(map(is_factory, specs)):
        if len(specs) > 1:
            raise PrunusError("A file.py:factory must be the only value of --data or --val.")
        return call_factory(specs[0])
    options = options or DataOptions()
    tables = _open_nonempty_tables(specs, model, infer_modality(model), options)
    return encode_tables(tables, model, options)


def encode_tables(tables: Sequence[Table], model: nn.Module, options: DataOptions) -> TableSamples:
    """Return the concatenated rows of `tables` as samples for `model`, read as `options` say."""
    modality, task = infer_modality(model), select_task(model, options)
    encoder = build_encoder(model, modality, task, options)
    class_names = list(options.classes or get_class_names(model))
    if options.classes and has_transformers_head(model, "TokenClassification"):
        _name_default_tags(model, options.classes)
    views = []
    for table in tables:
        views.append(_select_view(table, modality, task, class_names, options))
        if modality == "numeric":  # Later files may order their columns differently.
            options = replace(options, input_column=views[0].input_columns)
    _check_views(views, encoder)
    if modality == "numeric":
        output_count = _count_outputs(model, views[0], encoder)
        class_names = class_names or [str(index) for index in range(output_count)]
        if output_count == 1 and not options.classes:
            task = "regression"  # The labels stay numbers; task inference recognizes 0 and 1.
    for index, view in enumerate(views):
        if view.label_columns:
            parser = _build_label_parser(model, view, task, class_names, options)
            views[index] = replace(view, parse_label=parser)
    if views[0].label_columns and not has_descriptive_names(class_names):
        class_names = views[0].table.class_names.get(views[0].label_columns[0], [])
    return TableSamples(views, encoder, class_names)


def match_columns(options: DataOptions, data: Any) -> DataOptions:
    """Return `options` with the numeric columns of the opened `data`, in the same order."""
    if isinstance(data, TableSamples) and isinstance(data.encoder, NumericEncoder):
        return replace(options, input_column=data.views[0].input_columns)
    return options


def _open_nonempty_tables(
    specs: list[str], model: nn.Module, modality: str, options: DataOptions
) -> list[Table]:
    is_media_directory = any(
        Path(spec).is_dir() and not is_dataset_directory(Path(spec)) for spec in specs
    )
    if modality == "numeric" and (hasattr(model, "main_input_name") or is_media_directory):
        raise PrunusError(
            f"{type(model).__name__} has no tokenizer or preprocessing. "
            "Build its batches in a function: --data file.py:factory"
        )
    header_names = get_header_names(modality, select_task(model, options), options.input_column)
    tables = open_tables(specs, modality, header_names)
    for table in tables:
        if not table.row_count:
            raise PrunusError(f"{table.name} is empty: it has no rows.")
    return tables


def _name_default_tags(model: Any, names: Sequence[str]) -> None:
    """Replace the placeholders LABEL_0, ... of `model` by `names`, which determine the metric."""
    if list(model.config.id2label.values()) == [f"LABEL_{index}" for index in range(len(names))]:
        model.config.id2label = dict(enumerate(names))
        model.config.label2id = {name: index for index, name in enumerate(names)}


def _select_view(
    table: Table, modality: str, task: str | None, class_names: list[str], options: DataOptions
) -> TableView:
    """Return `table` with its input and label columns, and log the selection."""
    labels = options.label_column or ()
    labels = [labels] if isinstance(labels, str) else labels
    if task in ("classification", "multi-label") and not labels:
        has_indicators = set(map(normalize_name, table.columns)) >= set(
            map(normalize_name, class_names)
        )
        labels = class_names if has_indicators else ()
    inputs, labels = select_columns(table, modality, task, options.input_column, labels)
    if options.no_labels or task == "causal-lm":
        labels = []
    logger.info(
        "%s: %d rows; input columns: %s; label columns: %s",
        table.name,
        table.row_count,
        format_columns(inputs),
        format_columns(labels) or "none",
    )
    allows_empty_label = task in ("multi-label", "question-answering")
    return TableView(table, inputs, labels, allows_empty_label=allows_empty_label)


def _check_views(views: list[TableView], encoder: Encoder) -> None:
    """Raise unless all `views` have the same numbers of columns, which `encoder` accepts."""
    first = views[0]
    if len(first.input_columns) > (encoder.max_input_count or len(first.input_columns)):
        raise PrunusError(
            f"This model takes at most {encoder.max_input_count} --input-column; "
            f"got {format_columns(first.input_columns)}."
        )
    for view in views[1:]:
        for role in ("input_columns", "label_columns"):
            expected, actual = getattr(first, role), getattr(view, role)
            if len(actual) != len(expected):
                raise PrunusError(
                    f"The {role.replace('_', ' ')} differ: {first.table.name} has {expected} "
                    f"and {view.table.name} has {actual}."
                )


def _count_outputs(model: nn.Module, view: TableView, encoder: Encoder) -> int:
    """Return the number of values that `model` computes from the first row of numeric `view`."""
    try:
        batch = next(TableSamples([replace(view, label_columns=[])], encoder).load_batches([0]))
        device = next((parameter.device for parameter in model.parameters()), "cpu")
        return get_main_output(run_model_checked(model, batch.to(device))).numel()
    except PrunusError as error:
        raise PrunusError(
            f"{str(error).rstrip('.')}. The {len(view.input_columns)} input columns are "
            f"{format_columns(view.input_columns)}; select them with --input-column or "
            f"--label-column. {_FACTORY_ADVICE}"
        ) from error


def _build_label_parser(
    model: nn.Module,
    view: TableView,
    task: str | None,
    class_names: list[str],
    options: DataOptions,
) -> Callable[[Any], Any]:
    """Return the function that converts a label of `view` to a target of `model`."""
    if task in ("seq2seq", "speech-recognition"):
        return build_target_tokenizer(model, task, options)
    if task == "segmentation":
        return partial(read_mask, base_directory=view.table.base_directory)
    if task == "regression" or len(view.label_columns) > 1:
        return _parse_numbers
    class_map = ClassMap(class_names, view.table.class_names.get(view.label_columns[0], ()))
    if task == "multi-label":
        # One row cannot tell the indicators [0, 1] from the class ids [0, 1].
        rows = view.table.read_rows(range(min(view.table.row_count, _LABEL_PREVIEW_COUNT)))
        has_scores = all(class_map.is_score_list(view.get_label(row)) for row in rows)
        return class_map.get_id_or_scores if has_scores else class_map.encode_multi_hot
    return class_map.get_id_or_scores


def _parse_numbers(label: Any) -> float | list[float]:
    values = parse_nested(label)
    if isinstance(values, list):
        return [require_number(value, "each label") for value in values]
    return require_number(label, "without --classes, the label")
