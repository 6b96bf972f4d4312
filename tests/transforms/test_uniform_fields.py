from fractions import Fraction
from functools import cache
from itertools import chain, product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from zoo import (
    IDS,
    TEXT,
    TRANSFORMERS,
    make_causal_lm_spec,
    make_text_inputs,
    make_transformers_spec,
)

from prunus.allocation.budget import Budget
from prunus.allocation.solver import ErrorCurve, ErrorCurves
from prunus.allocation.uniform import UniformOptions, allocate_uniformly
from prunus.data.batch import Batch
from prunus.serialization.config_fields import ConfigFields
from prunus.structure.analysis import analyze_model
from prunus.structure.groups import Selection
from prunus.transforms.uniform_fields import find_depths, find_widths

SPECS = TRANSFORMERS | {
    "qwen2": make_causal_lm_spec(
        "Qwen2",
        num_key_value_heads=2,
        use_sliding_window=True,
        layer_types=["sliding_attention", "full_attention"] * 2,
        **TEXT | {"num_hidden_layers": 4},
    ),
    "scaled_gpt2": make_transformers_spec(
        "GPT2LMHeadModel",
        make_text_inputs,
        scale_attn_by_inverse_layer_idx=True,
        **IDS | {"n_embd": 64, "n_layer": 3, "n_head": 4},
    ),
}


@cache
def analyze_family(family):
    model, batch = SPECS[family].build_model(), Batch(*SPECS[family].make_inputs(2))
    config = ConfigFields(model)
    config.resolve_default_sizes()
    structure = analyze_model(model, [batch], batch)
    return config, structure, find_widths(config, structure)


@pytest.mark.parametrize(
    ("family", "expected_widths", "expected_runs"),
    [
        ("distilbert", ["hidden_dim", "dim n_heads"], [["1"]]),
        # The head size is derived from the hidden size, and two types of layer alternate.
        (
            "qwen2",
            ["intermediate_size", "hidden_size num_attention_heads num_key_value_heads"],
            [["2", "3"]],
        ),
        # The hidden size scales the embeddings, and norms hide the residual branches.
        ("gemma2", ["intermediate_size", "num_attention_heads num_key_value_heads"], []),
        # n_inner is None, and a layer's index scales its attention.
        ("scaled_gpt2", ["n_inner", "n_embd n_head"], []),
    ],
)
def test_only_fields_that_keep_the_function_are_found(family, expected_widths, expected_runs):
    config, structure, widths = analyze_family(family)
    assert {" ".join(sorted(chain(*width.fields))) for width in widths} == set(expected_widths)
    runs = chain(*(depth.layer_runs for depth in find_depths(config, structure, set())))
    assert [[name.rpartition(".")[2] for name in run] for run in runs] == expected_runs


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 2**16), st.floats(0.1, 0.95))
def test_allocation_has_the_least_error_of_any_valid_shape(seed, fraction):
    _, structure, widths = analyze_family("distilbert")
    rng, sizes, layer = (
        np.random.default_rng(seed),
        structure.units.sizes,
        "distilbert.transformer.layer.1",
    )
    curves = [
        ErrorCurve(rng.permutation(n), np.sort(rng.random(n)) / n, np.zeros(n)) for n in sizes
    ]
    errors = ErrorCurves(curves, {layer: rng.random()})
    groups = [width.find_groups(structure) for width in widths]
    quarters = [Fraction(n, 4) for n in (4, 3, 2, 1)]
    options = UniformOptions(
        groups, [quarters] * 2, [[layer]], lambda f: f[0] != quarters[2], lambda names: True
    )
    budget = Budget(structure.macs, fraction * structure.macs.amounts.sum())

    def evaluate_selection(selection):
        if budget.cost.compute_selected_terms(selection).sum() > budget.limit:
            return np.inf
        triples = zip(curves, selection.kept, structure.groups, strict=True)
        return sum(errors.drops[name] for name in selection.dropped) + sum(
            curve.errors[: len(curve.order) - len(kept)].sum()
            for curve, kept, group in triples
            if not group.name.startswith(tuple(selection.dropped))
        )

    alternatives = []
    for *fractions, dropped in product(quarters, quarters, [(), (layer,)]):
        counts = {
            g: int(sizes[g] * f) for each, f in zip(groups, fractions, strict=True) for g in each
        }
        if options.is_valid(fractions):
            kept = tuple(np.arange(counts[group]) for group in range(len(sizes)))
            alternatives.append(evaluate_selection(Selection(kept, frozenset(dropped))))
    selection = allocate_uniformly(structure, errors, [budget], options)
    assert evaluate_selection(selection) == pytest.approx(min(alternatives))
