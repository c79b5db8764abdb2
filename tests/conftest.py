import gc
import subprocess
from contextlib import ExitStack

import pytest

from benchmarks.link import linked_hosts
from tests.ranks import RankPools, preload_what_tests_import


def pytest_collection_finish():
    preload_what_tests_import()
    gc.freeze()  # collections need not look through the libraries that the tests have imported


@pytest.fixture(scope="session")
def ranks():
    """`ranks(3).run(function, *args)` calls the function on three running ranks of one gloo group.

    `ranks(3, device="emu")` has them on the emulated accelerator, where a race fails the test.
    """
    pools = RankPools()
    yield pools.get
    pools.close()


@pytest.fixture
def fresh_ranks():
    """As `ranks`, but they end with the test: for one that needs new processes, or leaves them unfit for others."""
    pools = RankPools()
    yield pools.get
    pools.close()


@pytest.fixture
def hosts():
    """Two network namespaces that can reach each other, at 10.0.0.1 and 10.0.0.2, and nothing else."""
    with ExitStack() as stack:
        try:
            linked = stack.enter_context(linked_hosts())
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"network namespaces cannot be made: {error}")
        yield tuple(linked)
