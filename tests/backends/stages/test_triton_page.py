"""docs/triton.md is true."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import msgspec.inspect
import pytest
from msgspec.structs import fields

from despina_wire.asr import TranscriptionRequest, UploadRequest
from despina_wire.embedding import ClassifyRequest, EmbeddingRequest, ScoreRequest
from despina_wire.events import event_list_type
from despina_wire.images import ImageRequest
from despina_wire.requests import Request
from despina_wire.sampling import Sampling
from despina_wire.tts import SpeechRequest, VoicesRequest
from despina_wire.turn import EndOfTurnRequest, VadRequest
from support.checkpoints import SMALL
from support.servers import DESPINA, ROOT

PAGE = (ROOT / "docs/triton.md").read_text()
ROOTS = [Sampling, Request, EmbeddingRequest, TranscriptionRequest, UploadRequest, SpeechRequest, VoicesRequest]
ROOTS += [VadRequest, EndOfTurnRequest, ClassifyRequest, ScoreRequest]
BETWEEN_STAGES = {"SpokenReply", "TalkerPrompt", "Tile", "SpokenTokens", "Codes", "PromptRewrite", "RewriteResult"}


def records_in(kind):
    if isinstance(kind, msgspec.inspect.StructType):
        yield kind.cls
    parts = [getattr(kind, name, None) for name in ("item_type", "value_type", "type")]
    for part in filter(None, [*parts, *getattr(kind, "types", ()), *getattr(kind, "fields", ())]):
        yield from records_in(part)


def test_the_reference_has_every_record_and_field_of_the_wire():
    documented = {}
    for name, tag, text in re.findall(r"(?m)^\| (?!Record )([A-Z]\w+) \| (?:`(\w+)` )?\|(.*)\|$", PAGE):
        listed = {field: bool(bold) for bold, field in re.findall(r"(\*\*)?`(\w+)`", text)}
        base = re.search(r"All of (\w+)", text)
        documented[name] = (tag or None, (documented[base[1]][1] if base else {}) | listed)
    kinds = msgspec.inspect.multi_type_info([*ROOTS, ImageRequest, event_list_type()])
    actual = {
        record.__name__: (record.__struct_config__.tag, {field.name: field.required for field in fields(record)})
        for kind in kinds
        for record in records_in(kind)
        if record.__name__ not in BETWEEN_STAGES
    }
    assert documented == actual


def test_its_examples_run(server, capsys):
    code = "\n".join(re.findall(r"(?s)```python\n(.*?)```", PAGE))
    exec(code.replace("127.0.0.1:8001", server.triton), {})
    answer, count, listed = capsys.readouterr().out.splitlines()
    assert "Paris" in answer and re.fullmatch(r"\d+ tokens", count) and listed == f"{SMALL} chat loaded"


@pytest.mark.slow
def test_perf_analyzers_figures_agree_with_its_export(server, tmp_path):
    documented = re.search(r"^perf_analyzer -m .*?(?=\n```)", PAGE, re.M | re.S)[0]
    program, *arguments = shlex.split(documented.replace("\\\n", "").replace("127.0.0.1:8001", server.triton))
    (tmp_path / "benchmarks").symlink_to(ROOT / "benchmarks")
    result = subprocess.run(
        [Path(DESPINA).with_name(program), *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    requests = json.loads((tmp_path / "profile.json").read_text())["experiments"][0]["requests"]
    # It counts a failure event as a success, so look at what it received.
    replies = [json.dumps(request["response_outputs"]) for request in requests]
    assert all("finish_reason" in reply and "failed" not in reply for reply in replies)
    starts, ends = [each["timestamp"] for each in requests], [each["response_timestamps"][-1] for each in requests]
    rate = len(requests) / (max(ends) - min(starts)) * 1e9
    reported = float(re.search(r"Throughput: ([\d.]+) infer", result.stdout)[1])
    print(result.stdout, len(requests), rate, (sum(ends) - sum(starts)) / len(ends) / 1e3)
    assert max(ends) - min(starts) > 30e9 and reported == pytest.approx(rate, rel=0.05)
