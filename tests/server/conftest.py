import pytest
from support.servers import PoolHarness, fit_bundle, start_server_thread


@pytest.fixture
def harness(tmp_path):
    """A pool in which the model `m` has a regression policy."""
    harness = PoolHarness(tmp_path)
    harness.publish_policy("m", fit_bundle())
    return harness


@pytest.fixture
def server(harness):
    with start_server_thread(harness.pool) as client:
        yield client
