from functools import partial

import pytest

from prunus.runtimes import latency_table
from prunus.runtimes.interface import Probe
from prunus.runtimes.latency_table import LatencyTable

SIZES = [8, 4, 2]


class FakeBench:
    """Each probe returns its own duration: `size` milliseconds, plus the current load."""

    def __init__(self, threads=1):
        self.threads, self.load_ms, self.built_sizes = threads, 0, []
        self.load_after_reference_ms = None

    def __repr__(self):
        return f"FakeBench({self.threads})"

    def build_pointwise_probe(self, size):
        if self.built_sizes and self.load_after_reference_ms is not None:
            self.load_ms = self.load_after_reference_ms
        self.built_sizes.append(size)
        return Probe(partial(self.compute_seconds, size), 1)

    def compute_seconds(self, size):
        return (size + self.load_ms) / 1000


@pytest.fixture(autouse=True)
def isolate_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(latency_table, "user_cache_path", lambda _: tmp_path)
    monkeypatch.setattr(latency_table, "measure_seconds", lambda call: call())


def read_row(**attributes):
    """Return the row that a new table gives, and whether all of its probes were built."""
    bench = FakeBench()
    vars(bench).update(attributes)
    return pytest.approx(LatencyTable(bench).measure_pointwise(SIZES)), bench.built_sizes == SIZES


def test_row_is_cached_per_configuration():
    assert [read_row(), read_row()] == [(SIZES, True), (SIZES, False)]
    assert read_row(threads=2) == (SIZES, True)


def test_corrupt_row_is_measured_again(tmp_path):
    read_row()
    (path,) = tmp_path.rglob("*.json")
    path.write_text("[1.")
    assert [read_row(), read_row()] == [(SIZES, True), (SIZES, False)]


@pytest.mark.parametrize("load", ["load_ms", "load_after_reference_ms"])
def test_row_measured_under_load_is_replaced(load):
    assert read_row(**{load: 10}) == ([18, 14, 12], True)
    assert [read_row(), read_row()] == [(SIZES, True), (SIZES, False)]


def test_load_does_not_replace_valid_row():
    read_row()
    assert read_row(load_ms=10) == (SIZES, False)
