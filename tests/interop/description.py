"""Holds the server's replies to its OpenAPI description."""

import json
import re
from pathlib import Path

from jsonschema import Draft202012Validator

DESCRIPTION = json.loads((Path(__file__).parents[2] / "crates/server/openapi.json").read_text())


def assert_described(method, path, reply):
    responses = DESCRIPTION["components"]["responses"]
    path = re.sub("(?<=/tables/)[^/]+", "{table}", path)
    endpoint = DESCRIPTION["paths"].get(re.sub("(?<=/schemas/)[^/]+", "{version}", path), {})
    if operation := endpoint.get(method.lower()):
        responses = operation["responses"]
    response = _resolved(responses[str(reply.status)])
    for name, header in response.get("headers", {}).items():
        assert name in reply.headers or not _resolved(header).get("required"), name
    media_type = reply.headers.get_content_type()
    content = response["content"][media_type]
    if media_type == "application/json":
        schema = content["schema"] | {"components": DESCRIPTION["components"]}
        Draft202012Validator(schema).validate(reply.json())
        assert reply.status == 200 or f"`{reply.json()['code']}`" in response["description"]


def _resolved(part):
    if "$ref" not in part:
        return part
    *_, kind, name = part["$ref"].split("/")
    return DESCRIPTION["components"][kind][name]
