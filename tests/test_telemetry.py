"""Importing prunus disables its dependencies' telemetry. Every sender is mocked."""

import os
import subprocess
import sys
from unittest.mock import Mock

import datasets
import huggingface_hub
import pytest
from huggingface_hub.utils import _telemetry as hub_telemetry

from prunus.telemetry import disable_telemetry


def test_import_sets_variables_without_loading_libraries():
    script = (
        "import os, sys, prunus;"
        "print(os.environ['HF_UPDATE_DOWNLOAD_COUNTS'], 'torch' in sys.modules)"
    )
    environment = os.environ | {"HF_UPDATE_DOWNLOAD_COUNTS": "1"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.split() == ["0", "False"]


def assert_sender_is_disabled(send_event, mock_sender):
    send_event()
    assert mock_sender.call_count == 1, "precondition: the library sends by default"
    disable_telemetry()
    send_event()
    assert mock_sender.call_count == 1


def test_previously_imported_hub_client_sends_no_event(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setattr(hub_telemetry, "_start_telemetry_thread", Mock())
    monkeypatch.setattr(hub_telemetry, "_TELEMETRY_QUEUE", queue := Mock())
    assert_sender_is_disabled(lambda: hub_telemetry.send_telemetry("topic"), queue.put)


def test_previously_imported_datasets_counts_no_download(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", True)
    monkeypatch.setattr(datasets.load, "get_session", get_session := Mock())
    assert_sender_is_disabled(lambda: datasets.load.increase_load_count("csv"), get_session)


def test_previously_initialized_openvino_sends_no_event(monkeypatch):
    from openvino_telemetry import Telemetry

    client = object.__new__(Telemetry)  # the constructor would create a real sender
    client.consent, client.sender, client.backend = True, Mock(), Mock()
    monkeypatch.delenv("OPENVINO_TELEMETRY_OPTOUT")
    assert_sender_is_disabled(lambda: client.send_event("a", "b", "c"), client.sender.send)


def test_transformers_requests_no_safetensors_conversion(monkeypatch):
    from transformers import BertConfig, BertModel, modeling_utils

    def load_missing_checkpoint():
        with pytest.raises(OSError, match="does not appear to have a file"):
            BertModel.from_pretrained("example/model", config=BertConfig(), use_safetensors=True)

    auto_conversion = Mock(return_value=(None, "main", False))
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION")
    # Offline mode blocks every request; only the conversion's own check is told otherwise.
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(modeling_utils, "is_offline_mode", lambda: False)
    monkeypatch.setattr(modeling_utils, "cached_file", Mock(return_value=None))
    monkeypatch.setattr(modeling_utils, "auto_conversion", auto_conversion)
    assert_sender_is_disabled(load_missing_checkpoint, auto_conversion)
