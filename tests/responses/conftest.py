import pytest


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def new_store(request, tmp_path_factory):
    """Gives the URL of an empty database."""
    if request.param == "postgresql":
        return request.getfixturevalue("postgres").new_database
    return lambda: f"sqlite:///{tmp_path_factory.mktemp('store')}/é/store.db"


@pytest.fixture
def create(client):
    """`responses.create`, short and greedy."""
    return lambda prompt="Hello!", **fields: client.responses.create(
        **{"input": prompt, "temperature": 0, "max_output_tokens": 8} | fields
    )
