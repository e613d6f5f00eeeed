"""The Helm chart, as the real `helm` renders it."""

import json
import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import yaml

from despina_tools.settings import read_settings
from support.programs import program
from support.servers import ROOT, serve_arguments

pytestmark = pytest.mark.slow

CHART = ROOT / "deploy/helm/despina"
SMALL = {"name": "small", "models": ["a/b"], "gpus": 0, "replicas": 3, "autoscaling": {"enabled": False}}
LARGE = {"name": "large", "models": ["a/b@v2", "c/d"], "vllm": {"enabled": True, "gpus": 4, "args": ["--seed", 7]}}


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
    return template, container, read_settings(serve_arguments([*container["command"], *container["args"]]))


def test_it_passes_the_strict_lint():
    assert helm("lint", "--strict").returncode == helm("lint", "--strict", groups=[LARGE]).returncode == 0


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
        assert container["resources"]["limits"] == {"nvidia.com/gpu": 1} and own.parameters == {"device": "cuda"}
        scaler = objects["HorizontalPodAutoscaler", name]["spec"]
        assert (scaler["scaleTargetRef"]["name"], scaler["metrics"][0]["pods"]["metric"]["name"]) == (
            name,
            "despina_queue_length",
        )
        assert "replicas" not in objects["Deployment", name]["spec"]


def test_frontends_take_variables():
    _, container, _ = pod(render(frontend={"env": {"OTEL_TRACES_SAMPLER_ARG": 0.1}}), "d-frontend")
    assert container["env"][-1] == {"name": "OTEL_TRACES_SAMPLER_ARG", "value": "0.1"}


def test_a_group_overrides_the_defaults_even_with_zero_and_false():
    objects = render(groups=[SMALL | {"args": ["--max-sequences", 8]}])
    _, container, settings = pod(objects, "d-triton-small")
    assert (settings.models, settings.parameters) == (["a/b"], {"max_sequences": "8", "device": "cpu"})
    assert "limits" not in container["resources"] and objects["Deployment", "d-triton-small"]["spec"]["replicas"] == 3
    assert not any(kind == "HorizontalPodAutoscaler" for kind, _ in objects)


def test_a_rollout_needs_no_spare_gpu_and_without_gpus_no_pod_is_missing():
    objects = render(groups=[LARGE, SMALL, SMALL | {"name": "own", "strategy": {"type": "Recreate"}}])
    strategies = {name: each["spec"].get("strategy") for (kind, name), each in objects.items() if kind == "Deployment"}
    for name, surge in {"d-triton-large": 0, "d-vllm-large": 0, "d-triton-small": 1}.items():
        assert strategies[name]["rollingUpdate"] == {"maxSurge": surge, "maxUnavailable": 1 - surge}
    assert strategies["d-triton-own"] == {"type": "Recreate"}


def test_vllm_serves_a_groups_first_model_to_its_tritons_alone():
    objects = render(groups=[LARGE, SMALL], hubEnv={"HF_HUB_OFFLINE": 1}, hubSecret="hub")
    triton, ours, settings = pod(objects, "d-triton-large")
    template = objects["Deployment", "d-vllm-large"]["spec"]["template"]
    (vllm,), labels = template["spec"]["containers"], template["metadata"]["labels"]
    assert vllm["args"][:4] == ["a/b", "--revision=v2", "--port=8000", "--tensor-parallel-size=4"]
    assert vllm["args"][-2:] == ["--seed", "7"] and vllm["resources"]["limits"] == {"nvidia.com/gpu": 4}
    assert ours["env"] == vllm["env"][-2:] and ours["env"][0] == {"name": "HF_HUB_OFFLINE", "value": "1"}
    service, policy = (objects[kind, "d-vllm-large"]["spec"] for kind in ("Service", "NetworkPolicy"))
    assert settings.engine_url == f"http://d-vllm-large:{service['ports'][0]['port']}"
    assert service["selector"] == policy["podSelector"]["matchLabels"] == labels
    assert policy["ingress"][0]["from"][0]["podSelector"]["matchLabels"].items() <= triton["metadata"]["labels"].items()
    assert not pod(objects, "d-triton-small")[2].engine_url and ("Deployment", "d-vllm-small") not in objects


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
    assert ("Job", "d-secret") in own and ("Service", "d-store") in own
    assert sources(given) == {"DESPINA_API_KEY": "keys", "DESPINA_STORE": "database"}
    assert not {"Job", "Role", "StatefulSet"} & {kind for kind, _ in given}


@pytest.mark.parametrize(
    ("values", "cause"),
    [({"groups": [SMALL, SMALL]}, "Two groups"), ({"groups": [SMALL | {"gpu": 1}]}, "gpu"), ({"groups": []}, "groups")],
)
def test_wrong_values_are_refused(values, cause):
    result = helm("template", "d", **values)
    assert result.returncode and cause in result.stderr


def test_a_large_number_in_a_flag_keeps_its_digits():
    objects = render(groups=[SMALL | {"args": ["--max-pixels", 1 << 20]}])
    assert pod(objects, "d-triton-small")[2].parameters["max_pixels"] == "1048576"


def python(container, *arguments, **environment):
    command = [sys.executable, *container["command"][1:], *arguments]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.parametrize("scheme", ["postgresql", "postgresql+psycopg"])
def test_frontends_wait_for_postgresql(postgres, scheme):
    template, frontend, _ = pod(render(), "d-frontend")
    (waiter,) = template["spec"]["initContainers"]
    assert waiter["env"] == frontend["env"][1:]
    postgres.control("stop")
    try:
        waiting = python(waiter, DESPINA_STORE=postgres.url("postgres").replace("postgresql", scheme))
        assert waiting.stdout.readline() == "Waiting for PostgreSQL\n" and waiting.poll() is None
    finally:
        postgres.control("start")
    waiting.communicate(timeout=60)
    assert waiting.returncode == 0


class Api(BaseHTTPRequestHandler):
    """As much of Kubernetes' API as creating a Secret needs."""

    def do_POST(self):
        secret = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.headers["Authorization"] != "Bearer token":
            self.send_response(403)
        else:
            stored = self.server.secrets.setdefault(f"{self.path}/{secret['metadata']['name']}", secret)
            self.send_response(201 if stored is secret else 409)
        self.send_header("Content-Length", 0)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def api(tmp_path):
    certify = (
        "req -x509 -newkey ed25519 -nodes -keyout key -out ca.crt -subj /CN=api -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([program("openssl"), *certify.split()], cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "ca.crt", tmp_path / "key")
    with HTTPServer(("127.0.0.1", 0), Api) as server:
        server.socket, server.secrets = tls.wrap_socket(server.socket, server_side=True), {}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_keys_are_drawn_once_in_the_cluster_so_that_every_rendering_is_the_same(api, tmp_path):
    objects = render()
    assert objects == render()
    (container,) = objects["Job", "d-secret"]["spec"]["template"]["spec"]["containers"]

    def install(namespace, token="token"):
        (tmp_path / "namespace").write_text(namespace)
        (tmp_path / "token").write_text(token)
        place = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(api.server_port)}
        hook = python(container, container["args"][0], tmp_path, **place)
        said, _ = hook.communicate(timeout=60)
        return said if hook.returncode else api.secrets[f"/api/v1/namespaces/{namespace}/secrets/d"]["stringData"]

    first, again, other = install("a"), install("a"), install("b")
    assert first.keys() == {"DESPINA_API_KEY", "PGPASSWORD"} and again == first
    assert len({*first.values(), *other.values()}) == 4 and "403" in install("c", "expired")
    order = ("ServiceAccount", "Role", "RoleBinding", "Job")
    weights = [int(objects[kind, "d-secret"]["metadata"]["annotations"]["helm.sh/hook-weight"]) for kind in order]
    assert weights == sorted(weights)
