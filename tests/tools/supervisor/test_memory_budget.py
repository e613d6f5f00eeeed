"""Under --memory-budget, idle models make room, and those in use stay."""

import pytest

from despina_tools.arguments import size
from despina_tools.supervisor.leases import Leases
from despina_wire.catalogue import LEASE_SECONDS, Lease
from support.checkpoints import write_tiny
from support.servers import endless_stream, serving


def loaded(server):
    return {model.id for model in server.client.models.list() if model.state == "loaded"}


@pytest.mark.slow
def test_the_least_recently_used_idle_model_is_unloaded(tiny, tmp_path):
    for name in "abc":
        (tmp_path / name).symlink_to(tiny("qwen3"))
    # Each is reckoned at 200 MiB before it loads, and then takes a little less: two fit, and three do not.
    with serving(*(tmp_path / name for name in "abc"), "--memory-budget", "470M", "--threads", 1) as server:
        assert loaded(server) == {"b", "c"}
        answer = server.complete(model="b").json()["choices"]
        assert server.complete(model="a").json()["choices"] == answer
        assert loaded(server) == {"a", "b"}

        with endless_stream(server, "b"):
            for name in "aca":
                assert server.complete(model=name).json()["choices"] == answer
                assert loaded(server) == {name, "b"}
        assert len(server.stages()) == 2 + 2 * 2  # Triton, the control model, and two stages of two models.
        assert server.http.get("/health/ready").status_code == 200 and "Traceback" not in server.log


@pytest.mark.slow
def test_a_model_that_could_never_fit_is_refused_with_both_sizes(tiny):
    with serving(tiny("qwen3"), "--memory-budget", "50M", wait=False) as server:
        assert server.process.wait(120) == 1
        assert "MiB of a --memory-budget of 50 MiB" in server.log and "Traceback" not in server.log


@pytest.mark.slow
def test_one_budget_covers_the_caches_of_all_models_and_idle_prefixes_go_first(tmp_path):
    def cached(model, number):
        reply = server.complete([number] * 500, model=model, max_tokens=1).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    def resident_mib():
        lines = server.http.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith("despina_model_resident_bytes")) / 2**20

    # A prompt takes 64 MiB of KV cache.
    wide = {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128, "num_hidden_layers": 8}
    (tmp_path / "b").symlink_to(write_tiny("llama", tmp_path / "a", **wide))
    with serving(tmp_path / "a", tmp_path / "b", "--memory-budget", "1200M") as server:
        assert [cached("a", number) for number in range(16)] == [0] * 16
        assert [cached("a", number) for number in (15, 14, 13, 12, 11, 0)] == [499] * 5 + [0]
        assert [cached("b", number) for number in (0, 1, 2, 3, 3)] == [0, 0, 0, 0, 499]
        assert resident_mib() < 1200 and loaded(server) == {"a", "b"}


def test_a_lease_holds_its_models_until_it_ends_or_lapses():
    leases = Leases()
    leases.record(Lease("killed", ["a"]), now=0)
    leases.record(Lease("ended", ["b", "c"]), now=1)
    assert leases.idle(["a", "b", "c", "d"], now=2) == ["d"]
    leases.record(Lease("ended"), now=3)
    leases.record(Lease("renewed", ["d"]), now=4)
    leases.record(Lease("renewed", ["d"]), now=LEASE_SECONDS)
    assert leases.idle(["d", "c", "b", "a"], now=LEASE_SECONDS + 10) == ["a", "c", "b"]


@pytest.mark.parametrize(("text", "mib"), [("512", 512), ("512M", 512), ("1.5g", 1536), ("2 GiB", 2048)])
def test_sizes_are_read_as_people_write_them(text, mib):
    assert size(text) == mib << 20
