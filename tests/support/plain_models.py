"""Triton models as a team has them, with nothing of Despina's."""

import httpx

TENSORS = """
input [{ name: "x", data_type: TYPE_FP32, dims: [1] }]
output [{ name: "y", data_type: TYPE_FP32, dims: [1] }]
"""
_MULTIPLIER = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "x", "data_type": "TYPE_FP32", "dims": [1]})
        config.add_output({"name": "y", "data_type": "TYPE_FP32", "dims": [1]})
        return config

    def execute(self, requests):
        inputs = [pb_utils.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x * FACTOR)]) for x in inputs]
"""


def write_model(repository, name, config, file=None, content="", version=1):
    (folder := repository / name / str(version)).mkdir(parents=True, exist_ok=True)
    if config is not None:
        (folder.parent / "config.pbtxt").write_text(config)
    if file:
        (folder / file).write_text(content)


def write_multiplier(repository, name, factor, more_config="", version=1):
    """With `more_config` None, it has no config.pbtxt."""
    config = None if more_config is None else f'backend: "python"\n{TENSORS}{more_config}'
    write_model(repository, name, config, "model.py", _MULTIPLIER.replace("FACTOR", str(factor)), version)


def write_twice(repository, name, step):
    """An ensemble that passes `step` two times."""
    steps = ", ".join(
        f'{{ model_name: "{step}" model_version: -1 input_map {{ key: "x" value: "{given}" }} '
        f'output_map {{ key: "y" value: "{made}" }} }}'
        for given, made in (("x", "half"), ("half", "y"))
    )
    write_model(repository, name, f'platform: "ensemble"\n{TENSORS}ensemble_scheduling {{ step [{steps}] }}')


def multiplied(server, name):
    """What a model makes of 1, over HTTP. None if it does not answer."""
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}]}
    reply = httpx.post(f"{server.triton_http}/v2/models/{name}/infer", json=body, trust_env=False, timeout=60)
    return reply.json()["outputs"][0]["data"][0] if reply.is_success else None
