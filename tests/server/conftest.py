from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.harness import ScriptedServer, wait_until


def pytest_configure(config):
    # The client calls /v1/completions deprecated, and it is tested all the same.
    config.addinivalue_line("filterwarnings", "ignore::DeprecationWarning:tests.server.harness")


def _reused(server):
    """Each test finds the server without a script, and must leave it with no pages held."""
    yield server
    server.direct()
    wait_until(server.is_idle)


@pytest.fixture(scope="package")
def _server(tmp_path_factory):
    with ScriptedServer(tmp_path_factory.mktemp("server"), "--prefill-step-size", 64) as server:
        yield server.ready()


@pytest.fixture(scope="package")
def _cramped_server(tmp_path_factory):
    limits = ("--decode-concurrency", 1, "--max-queue", 2)
    with ScriptedServer(tmp_path_factory.mktemp("cramped"), *limits) as server:
        yield server.ready()


@pytest.fixture
def server(_server):
    yield from _reused(_server)


@pytest.fixture
def cramped_server(_cramped_server):
    """Runs one sequence at a time and queues two."""
    yield from _reused(_cramped_server)


@pytest.fixture
def pool():
    threads = ThreadPoolExecutor(20)
    yield threads
    threads.shutdown(wait=False)
