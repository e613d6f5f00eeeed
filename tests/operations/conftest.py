import pytest

from support.checkpoints import write_tiny


@pytest.fixture(scope="package")
def long(tmp_path_factory):
    """A tiny model whose replies can go on for minutes."""
    return write_tiny("qwen3", tmp_path_factory.mktemp("models") / "long", max_position_embeddings=8192)
