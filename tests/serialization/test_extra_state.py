import json
from collections import OrderedDict

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from results import save_result
from torch import nn

import prunus
from prunus.errors import PrunusWarning


class ReadOnlyStateLayer(nn.Linear):
    def __init__(self, state=None):
        super().__init__(2, 2)
        self.state = state

    def get_extra_state(self):
        return self.state


class StatefulLayer(ReadOnlyStateLayer):
    def set_extra_state(self, state):
        self.state = state


class HookedLayer(nn.Linear):
    offset = torch.zeros(2)

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}offset"] = self.offset

    def _load_from_state_dict(self, state_dict, prefix, *args):
        self.offset = state_dict.pop(f"{prefix}offset")
        super()._load_from_state_dict(state_dict, prefix, *args)


def reload_state(state, path):
    save_result(nn.Sequential(StatefulLayer(state)), path, overwrite=True)
    return prunus.load(path, nn.Sequential(StatefulLayer("initial")))[0].state


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
STATES = st.recursive(
    SCALARS, lambda x: st.lists(x) | st.tuples(x, x) | st.dictionaries(SCALARS, x), max_leaves=8
)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(STATES)
def test_builtin_values_round_trip(tmp_path_factory, state):
    assert repr(reload_state(state, tmp_path_factory.mktemp("state") / "out")) == repr(state)


def test_tensors_and_special_values_round_trip(tmp_path):
    tensor = torch.arange(6.0).reshape(2, 3).T.bfloat16()
    numbers = [1.0, 1, True, float("nan"), -float("inf"), 2**70, np.float32(0.5), np.arange(3)]
    state = OrderedDict(a=tensor, b=tensor, numbers=numbers, c=(tensor.shape, tensor.dtype, {1}))
    assert repr(reload_state(state, tmp_path / "out")) == repr(state)
    assert reload_state(None, tmp_path / "out") is None
    assert not (tmp_path / "out/extra_state.safetensors").exists()


def test_state_dict_hook_entry_round_trips(tmp_path):
    model = HookedLayer(2, 2)
    model.offset = torch.ones(2)
    assert prunus.load(save_result(model, tmp_path / "out"), HookedLayer(2, 2)).offset.tolist() == [
        1,
        1,
    ]


def test_value_that_requires_pickle_is_rejected(tmp_path):
    with pytest.raises(prunus.PrunusError, match=r"extra state '0\._extra_state'.*range"):
        reload_state({"steps": range(3)}, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_state_without_setter_must_match(tmp_path):
    path = save_result(ReadOnlyStateLayer(2.5), tmp_path / "out")
    assert prunus.load(path, ReadOnlyStateLayer(2.5)).state == 2.5
    with pytest.raises(prunus.PrunusError, match="set_extra_state"):
        prunus.load(path, ReadOnlyStateLayer(1.0))


def test_directory_without_extra_state_loads_with_warning(tmp_path):
    path = save_result(StatefulLayer(2.5), tmp_path / "out") / "prunus.json"
    manifest = json.loads(path.read_text())
    del manifest["extra_state"]
    path.write_text(json.dumps(manifest))
    with pytest.warns(PrunusWarning, match="no extra state"):
        assert prunus.load(path.parent, StatefulLayer(1.0)).state == 1.0
