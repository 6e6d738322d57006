import os
import shutil

import pytest
import torch
from hypothesis import settings

from tests.support import models, tokenizers
from tests.support.processes import Http, Shard

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Triton reads this when it is imported, which transformers may do at any time.
os.environ.setdefault("TRITON_INTERPRET", str(int(not torch.accelerator.is_available())))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return models.save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def folder(tiny_model, tmp_path):
    """A copy of the random model, to spoil."""
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.fixture(scope="session")
def scripted_model(tmp_path_factory):
    return models.save_scripted(tmp_path_factory.mktemp("scripted"), tokenizers.byte_level())


@pytest.fixture(scope="session")
def scripted_shard(scripted_model):
    with Shard(scripted_model, "--max-batch-prefill-tokens", 32, "--max-batch-size", 8) as shard:
        yield shard.ready()


@pytest.fixture(scope="session")
def scripted(scripted_shard):
    """A router in front of the scripted model."""
    with Http("router", "--shard", scripted_shard.address) as router:
        yield router.ready()


@pytest.fixture(scope="session")
def tiny(tiny_model):
    """A whole server for the random model."""
    with Http("serve", "--model-id", tiny_model, self_check=True) as server:
        yield server.ready()
