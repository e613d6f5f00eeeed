"""/openapi.json, and /docs in headless Chromium."""

import json
import re

import jsonschema
import pytest
from playwright.sync_api import expect, sync_playwright

from support.checkpoints import SMALL
from support.programs import program
from support.servers import serving


@pytest.fixture(scope="module")
def description(server):
    return server.http.get("/openapi.json").json()


@pytest.fixture(scope="module")
def operations(description):
    return {(method, path): each for path, methods in description["paths"].items() for method, each in methods.items()}


def test_every_route_has_a_summary_of_its_own(operations):
    assert {("post", "/chat/completions"), ("get", "/responses/{response_id}"), ("get", "/metrics")} <= set(operations)
    for route, operation in operations.items():
        assert not operation["summary"].istitle(), route  # FastAPI makes one of the function's name, in title case.


def test_every_route_describes_its_body_and_its_reply(operations):
    posts = {path: operation for (method, path), operation in operations.items() if method == "post"}
    assert all(("requestBody" in operation) != path.endswith("/cancel") for path, operation in posts.items())
    for route, operation in operations.items():
        assert all("$ref" in str(body) for body in operation.get("requestBody", {}).get("content", {}).values())
        assert all(reply["schema"] for reply in operation["responses"]["200"]["content"].values()), route


def test_every_reference_resolves_to_a_valid_schema(description):
    schemas = description["components"]["schemas"]
    references = set(re.findall(r'"\$ref": "([^"]*)"', json.dumps(description)))
    assert references == {f"#/components/schemas/{name}" for name in schemas}
    for schema in schemas.values():
        jsonschema.Draft202012Validator.check_schema(schema)


def test_every_default_fits_its_field(description):
    for name, schema in description["components"]["schemas"].items():
        for field, each in schema.get("properties", {}).items():
            validator = jsonschema.Draft202012Validator(each | {"components": description["components"]})
            assert "default" not in each or validator.is_valid(each["default"]), (name, field)


def test_a_route_does_not_list_a_field_that_it_refuses(description):
    schemas = description["components"]["schemas"]
    assert "request_id" in schemas["ChatCompletionRequest"]["properties"]
    assert "request_id" not in schemas["ResponseRequest"]["properties"]


def test_a_chat_lists_its_real_fields_with_their_bounds(description):
    fields = description["components"]["schemas"]["ChatCompletionRequest"]["properties"]
    assert {"messages", "tools", "top_n_sigma", "n_predict"} <= fields.keys() and "mirostat" not in fields
    assert (fields["n"]["minimum"], fields["n"]["maximum"], fields["n"]["default"]) == (1, 128, 1)


@pytest.mark.parametrize(
    "path",
    [
        "/chat/completions",
        "/completions",
        "/responses",
        "/messages",
        "/messages/count_tokens",
        "/tokenize",
        "/detokenize",
    ],
)
def test_an_example_is_served_and_both_it_and_its_reply_fit_their_schemas(server, description, operations, path):
    operation = operations["post", path]
    body = operation["requestBody"]["content"]["application/json"]
    response = server.http.post(path, json=body["example"])
    assert response.status_code == 200, response.text
    reply = operation["responses"]["200"]["content"]["application/json"]
    for value, schema in ((body["example"], body["schema"]), (response.json(), reply["schema"])):
        jsonschema.validate(value, schema | {"components": description["components"]})


@pytest.mark.parametrize("path", ["/chat/completions", "/completions", "/models", "/health/ready"])
def test_a_reply_has_no_field_that_its_schema_lacks(server, description, operations, path):
    if operation := operations.get(("post", path)):
        extras = {"return_token_ids": True, "prompt_logprobs": 1, "return_stage_metrics": True, "max_tokens": 1}
        response = server.http.post(
            path, json=operation["requestBody"]["content"]["application/json"]["example"] | extras
        )
    else:
        operation, response = operations["get", path], server.http.get(path)
    schemas = description["components"]["schemas"]
    closed = {name: schema | {"additionalProperties": False} for name, schema in schemas.items()}
    reply = operation["responses"]["200"]["content"]["application/json"]
    jsonschema.validate(response.json(), reply["schema"] | {"components": {"schemas": closed}})


@pytest.mark.slow
def test_docs_needs_no_network_and_sends_a_request_with_the_key():
    with serving(SMALL, "--api-key", "sk-page") as served, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program("chromium")).new_page()
        page.set_default_timeout(120_000)
        urls, faults = [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
        page.goto(f"{served.url}/docs/")
        chat = page.locator(".opblock", has_text="Chat with a model")
        chat.get_by_text("Chat with a model").click()
        chat.get_by_role("button", name="Try it out").click()
        chat.get_by_role("button", name="Execute").click()
        result = chat.locator(".live-responses-table")
        expect(result).to_contain_text("invalid_api_key", timeout=120_000)
        page.get_by_role("button", name="Authorize", exact=True).click()
        page.locator(".modal-ux input").fill("sk-page")
        page.get_by_role("button", name="Apply credentials").click()
        page.locator(".modal-ux").get_by_role("button", name="Close").last.click()
        chat.get_by_role("button", name="Execute").click()
        expect(result).to_contain_text("chat.completion", timeout=120_000)
        assert not faults and [url for url in urls if not url.startswith((served.url, "data:"))] == []
