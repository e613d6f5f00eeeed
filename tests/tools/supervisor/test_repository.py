"""Reading a model repository as people save it, and making what it lacks."""

import shutil

import pytest

from despina_backends import registry
from despina_tools.supervisor.repository import Repository, default_repository
from despina_wire.errors import SetupError


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(default_repository(), tmp_path / "models")


def configs(repository):
    return {name: entry.config for name, entry in repository.entries.items()}


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_byte_order_mark_and_line_ends_change_nothing(folder, encoding, newline):
    for path in folder.glob("*/config.pbtxt"):
        path.write_text("# Réglages\n" + path.read_text(), encoding, newline=newline)
    assert configs(Repository(folder)) == configs(Repository(default_repository()))


@pytest.mark.parametrize(
    ("encoding", "old", "new", "cause"),
    [
        ("utf-16", "", "", "it is not in UTF-8"),
        ("cp1252", "# Chat", "# Café", "it is not in UTF-8"),
        ("utf-8", "platform", "plattform", r"3:1 .*plattform"),
        ("utf-8", 'value: "request"', 'value: "events"', "in a circle"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(folder, encoding, old, new, cause):
    path = folder / "chat/config.pbtxt"
    path.write_text(path.read_text().replace(old, new), encoding)
    with pytest.raises(SetupError, match=f"Cannot read .*chat/config.pbtxt: .*{cause}"):
        Repository(folder)


def test_a_copied_folder_goes_by_its_own_name(folder):
    shutil.copytree(folder / "prompt", folder / "prompt--copy")
    assert Repository(folder).entries["prompt--copy"].name == "prompt--copy"


@pytest.mark.parametrize("kind", registry.KINDS, ids=lambda kind: kind.name)
def test_a_missing_ensemble_is_made_like_the_built_in_one(kind):
    shipped, bare = Repository(default_repository()), Repository(default_repository())
    bare.entries.clear()
    made, own = bare.template_for(kind), shipped.template_for(kind)
    assert (made.get("jobs"), made.kind) == (own.get("jobs"), kind)
    assert made.steps == own.steps or kind.voice_stages  # The one shipped `listen` has no suffix.
    for made_name, own_name in zip([kind.name, *made.steps], [kind.name, *own.steps], strict=True):
        made, own = bare.entries[made_name].config, shipped.entries[own_name].config
        assert all(tensor in made.input for tensor in own.input) and list(made.output) == list(own.output)
        assert made.model_transaction_policy == own.model_transaction_policy
        assert list(made.instance_group) == list(own.instance_group)
