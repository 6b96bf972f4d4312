"""The fraction of a pruning error that remains after the refit.

First-order estimates omit it. In a deep ReLU network, refitting the later layers compensates for
much of an early layer's error. No such effect was measured in a transformer.
"""

from dataclasses import replace

import numpy as np

from prunus.allocation.solver import ErrorCurves
from prunus.structure.costs import Floats
from prunus.structure.model_structure import Structure
from prunus.transforms.obs import find_dense_consumers

_GAIN_PER_LAYER, _MAX_GAIN = 1.04, 8.0


def compute_attenuation_factors(structure: Structure) -> Floats:
    """Return for each layer gain^−n, where n is the number of later refitted ReLU layers."""
    compensates = np.array(
        [bool(layer.relu_scale and layer.is_aligned) for layer in structure.layers], int
    )
    gain = min(_GAIN_PER_LAYER, _MAX_GAIN ** (1 / max(compensates.sum(), 1)))
    return gain ** (compensates.cumsum() - compensates.sum()).astype(float)


def attenuate_errors(structure: Structure, errors: ErrorCurves) -> ErrorCurves:
    """Return `errors` attenuated by the refit. The errors of dropped blocks are unchanged."""
    factors_by_layer, consumers = (
        compute_attenuation_factors(structure),
        find_dense_consumers(structure),
    )
    if not len(factors_by_layer):
        return errors
    curves = [
        replace(
            curve, errors=curve.errors * factors_by_layer[consumers[group] or slice(None)].mean()
        )
        for group, curve in enumerate(errors.curves)
    ]
    factors = {index: values * factors_by_layer[index] for index, values in errors.factors.items()}
    return ErrorCurves(curves, errors.drops, factors)
