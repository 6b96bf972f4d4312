"""Helpers for tests that prune a model without `prunus.compress`."""

import numpy as np
import torch

from prunus.data.batch import Batch
from prunus.structure.analysis import analyze_model
from prunus.structure.calls import iter_output_tensors
from prunus.structure.groups import Selection
from prunus.structure.pruning import prune_model


def analyze_inputs(model, inputs, kwargs=None, keep=()):
    """Return the structure of `model` for a two-sample batch of `inputs` and `kwargs`."""
    batch = Batch(tuple(inputs), kwargs or {}, size=2)
    return analyze_model(model, [batch], batch.slice_samples(0, 1), keep)


def make_random_selection(structure, seed=1, fraction=2 / 3, dropped=()):
    """Return a selection that keeps a random `fraction` of each group's units."""
    rng = np.random.default_rng(seed)
    kept = (np.sort(rng.permutation(n)[: max(1, int(fraction * n))]) for n in structure.units.sizes)
    return Selection(tuple(kept), frozenset(dropped))


def prune_randomly(model, inputs, kwargs=None):
    """Return `model` pruned to a random selection."""
    structure = analyze_inputs(model, inputs, kwargs)
    return prune_model(model, structure, make_random_selection(structure))


def assert_outputs_close(actual_model, expected_model, inputs, kwargs=None):
    """Assert that both models give close outputs for `inputs` and `kwargs`."""
    with torch.no_grad():
        actual, expected = (
            list(iter_output_tensors(m(*inputs, **kwargs or {})))
            for m in (actual_model, expected_model)
        )
    assert actual
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-3)
