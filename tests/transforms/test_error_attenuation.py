import numpy as np
import pytest
import torch
from method_contexts import build_context
from torch import nn

from prunus.allocation.solver import ErrorCurve, ErrorCurves
from prunus.data.batch import Batch
from prunus.transforms.error_attenuation import attenuate_errors, compute_attenuation_factors
from prunus.transforms.structured import analyze_structure, copy_original


def analyze_sequential_model(depth, activation):
    layers = [part for _ in range(depth) for part in (nn.Linear(4, 4), activation())]
    batches = [Batch((torch.randn(8, 4),), size=8)]
    context = build_context(nn.Sequential(*layers, nn.Linear(4, 2)), batches, batches)
    return analyze_structure(context, copy_original(context))


def test_error_is_attenuated_by_each_relu_layer_after_its_consumer():
    curve = ErrorCurve(np.arange(4), np.ones(4), np.zeros(4))
    errors = attenuate_errors(
        analyze_sequential_model(4, nn.ReLU),
        ErrorCurves([curve] * 4, {"block": 1.0}, {0: np.ones(1)}),
    )
    first, second, third, last = (curve.errors[0] for curve in errors.curves)
    assert 0.5 < errors.factors[0] < first < second < third == last == 1
    assert errors.drops == {"block": 1.0}


def test_attenuation_is_bounded_and_requires_relu():
    assert compute_attenuation_factors(
        analyze_sequential_model(100, nn.ReLU)
    ).min() == pytest.approx(1 / 8, rel=0.03)
    assert (compute_attenuation_factors(analyze_sequential_model(4, nn.GELU)) == 1).all()
