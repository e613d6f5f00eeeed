from contextlib import ExitStack
from functools import cache

import pytest

from support.painters import write_lora, write_painter
from support.painting import running_stages


@pytest.fixture(scope="session")
def painter(tmp_path_factory):
    """Gives the folder of a tiny random checkpoint."""
    return cache(lambda kind: write_painter(kind, tmp_path_factory.mktemp("painters") / kind))


@pytest.fixture(scope="session")
def lora(painter, tmp_path_factory):
    return cache(lambda kind, seed=0: write_lora(painter(kind), tmp_path_factory.mktemp("loras"), seed))


@pytest.fixture(scope="session")
def stages(painter):
    with ExitStack() as stack:
        yield cache(lambda kind: stack.enter_context(running_stages(painter(kind))))
