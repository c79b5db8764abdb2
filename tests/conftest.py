import gc

import pytest

from tests.ranks import RankPool


def pytest_collection_finish():
    gc.freeze()  # collections need not look through the libraries that the tests have imported


@pytest.fixture(scope="session")
def ranks():
    """`ranks(3).run(function, *args)` calls the function on three running ranks of one gloo group."""
    pools = {}
    yield lambda size: pools.setdefault(size, RankPool(size))
    for pool in pools.values():
        pool.close()
