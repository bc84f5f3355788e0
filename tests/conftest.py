import os
import tempfile
from contextlib import nullcontext

import pytest

from tests.support.widths import host_scheduled_as


def pytest_addoption(parser):
    parser.addoption(
        "--host-as", metavar="TARGET", help="give the host the vector registers of this CPU target"
    )


def pytest_configure(config):
    """No test, and no process that one starts, may touch the user's own cache or remote cache."""
    environment = pytest.MonkeyPatch()
    directory = tempfile.TemporaryDirectory(prefix="tensorkiln-tests-", ignore_cleanup_errors=True)
    config.add_cleanup(directory.cleanup)
    config.add_cleanup(environment.undo)
    settings = ("CACHE_", "COMPILE_JOBS", "EXPLAIN_MISSES", "FAIL_ON_MISS", "REMOTE_CACHE", "TUNE")
    for name in list(os.environ):
        if name.startswith(tuple(f"TENSORKILN_{setting}" for setting in settings)):
            environment.delenv(name)
    environment.setenv("TENSORKILN_CACHE_DIR", directory.name)


@pytest.fixture(autouse=True, scope="session")
def _host_registers(request):
    target = request.config.getoption("--host-as")
    with host_scheduled_as(target) if target else nullcontext():
        yield
