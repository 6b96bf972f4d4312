import pytest
from simulated_timing import install_simulated_timing

from prunus.runtimes import latency_table


@pytest.fixture(autouse=True, scope="session")
def simulate_timing(tmp_path_factory):
    """Make latencies deterministic, and keep them out of the user's cache directory."""
    with pytest.MonkeyPatch.context() as patch:
        install_simulated_timing(patch)
        cache_directory = tmp_path_factory.mktemp("cache")
        patch.setattr(latency_table, "user_cache_path", lambda _: cache_directory)
        yield
