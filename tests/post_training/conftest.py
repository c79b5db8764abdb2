import pytest
import torch

from tests.post_training.runs import MODELS, store


@pytest.fixture(scope="session")
def hub(tmp_path_factory):
    """The folder of each tiny model, by its name."""
    dtypes = dict.fromkeys(MODELS, torch.float32) | {"wide": torch.bfloat16}  # that one is for quantising
    return {name: store(name, tmp_path_factory.mktemp(name), dtype) for name, dtype in dtypes.items()}
