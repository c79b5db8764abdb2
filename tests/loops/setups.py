import pytest

from tests.reference import SETUPS

_SAMPLE = ("stage1-network-2", "stage2-shared_memory-3", "stage3-network-2", "stage3-shared_memory-2")

# For behaviour that hardly depends on the transport or the number of ranks, where `everywhere` would only cost time.
at_each_stage = pytest.mark.parametrize("setup", [setup for setup in SETUPS if setup.id.startswith(_SAMPLE)])
