"""The Helm chart, as the real `helm` renders it."""

import json
import subprocess

import pytest
import yaml

from despina_tools.cli import read_settings
from support.programs import program
from support.servers import ROOT

CHART = ROOT / "deploy/helm/despina"
SMALL = {"name": "small", "models": ["a/b"], "gpus": 0, "replicas": 3, "autoscaling": {"enabled": False}}


def helm(*arguments, **values):
    command = [program("helm"), *arguments, CHART, "--values", "-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render(**values):
    result = helm("template", "d", **values)
    assert result.returncode == 0, result.stderr
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(result.stdout) if each}


def pod(objects, name):
    template = objects["Deployment", name]["spec"]["template"]
    (container,) = template["spec"]["containers"]
    return template, container, read_settings([*container["command"][1:], *container["args"]])


def test_it_passes_the_strict_lint():
    assert helm("lint", "--strict").returncode == 0


def test_frontends_find_each_group_at_a_headless_service_that_only_they_may_reach():
    objects = render()
    frontend, _, settings = pod(objects, "d-frontend")
    assert settings.triton_address == ["d-triton-chat:8001", "d-triton-embeddings:8001"]
    policy = objects["NetworkPolicy", "d-triton"]["spec"]
    assert policy["ingress"][0]["from"] == [{"podSelector": {"matchLabels": frontend["metadata"]["labels"]}}]
    for name, _, port in (address.partition(":") for address in settings.triton_address):
        (template, container, own), service = pod(objects, name), objects["Service", name]["spec"]
        assert (service["clusterIP"], service["selector"]) == ("None", template["metadata"]["labels"])
        assert policy["podSelector"]["matchLabels"].items() <= service["selector"].items()
        assert {each["name"]: each["containerPort"] for each in container["ports"]} == {
            "grpc": int(port),
            "status": own.status_port,
        }
        assert own.triton_port == int(port) and template["spec"]["terminationGracePeriodSeconds"] > own.drain_seconds
        assert container["resources"]["limits"] == {"nvidia.com/gpu": 1}
        scaler = objects["HorizontalPodAutoscaler", name]["spec"]
        assert (scaler["scaleTargetRef"]["name"], scaler["metrics"][0]["pods"]["metric"]["name"]) == (
            name,
            "despina_queue_length",
        )
        assert "replicas" not in objects["Deployment", name]["spec"]


def test_a_group_overrides_the_defaults_even_with_zero_and_false():
    objects = render(groups=[SMALL | {"args": ["--max-sequences", 8]}])
    _, container, settings = pod(objects, "d-triton-small")
    assert (settings.models, settings.parameters) == (["a/b"], {"max_sequences": "8", "device": "cpu"})
    assert "limits" not in container["resources"] and objects["Deployment", "d-triton-small"]["spec"]["replicas"] == 3
    assert not any(kind == "HorizontalPodAutoscaler" for kind, _ in objects)


def test_secrets_are_made_unless_the_operator_has_them():
    def sources(objects):
        return {
            each["name"]: each.get("value") or each["valueFrom"]["secretKeyRef"]["name"]
            for each in pod(objects, "d-frontend")[1]["env"]
        }

    own, given = render(), render(apiKeySecret="keys", store={"secret": "database"})
    assert sources(own) == {
        "DESPINA_API_KEY": "d",
        "DESPINA_STORE": "postgresql://despina@d-store/despina",
        "PGPASSWORD": "d",
    }
    assert own["Secret", "d"]["data"].keys() == {"DESPINA_API_KEY", "PGPASSWORD"} and ("Service", "d-store") in own
    assert sources(given) == {"DESPINA_API_KEY": "keys", "DESPINA_STORE": "database"}
    assert not {"Secret", "StatefulSet"} & {kind for kind, _ in given}


@pytest.mark.parametrize(
    ("values", "cause"),
    [({"groups": [SMALL, SMALL]}, "Two groups"), ({"groups": [SMALL | {"gpu": 1}]}, "gpu"), ({"groups": []}, "groups")],
)
def test_wrong_values_are_refused(values, cause):
    result = helm("template", "d", **values)
    assert result.returncode and cause in result.stderr
