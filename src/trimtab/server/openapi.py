"""The OpenAPI document, derived from the types that decode the requests."""

from http import HTTPStatus
from typing import Any

import msgspec

from trimtab.protocol.topics import NAME_PATTERN
from trimtab.protocol.verdict import Verdict
from trimtab.server.bodies import JSON_CONTENT_TYPE
from trimtab.server.endpoints import ENDPOINTS, MODEL_PATH_PREFIX
from trimtab.server.errors import ErrorBody

PROBE_SUMMARIES = frozendict({"/healthz": "Liveness", "/readyz": "Readiness, which does not depend on Kafka"})


def build_openapi_document() -> dict[str, Any]:
    body_types = [endpoint.body_type for endpoint in ENDPOINTS.values()]
    (verdict_schema, error_schema, *body_schemas), schemas = msgspec.json.schema_components(
        [Verdict | list[Verdict], ErrorBody, *body_types], ref_template="#/components/schemas/{name}"
    )
    schemas["Verdict"]["required"] = list(Verdict.__struct_fields__)  # A response also has those with defaults.
    schemas["Reason"]["description"] = "Why a prediction was accepted or rejected."
    model_schema = {"type": "string", "pattern": NAME_PATTERN.replace(r"\Z", "$")}  # ECMAScript has no \Z.
    paths: dict[str, Any] = {}
    for (name, endpoint), body_schema in zip(ENDPOINTS.items(), body_schemas, strict=True):
        responses = (
            {"200": _describe_json("A verdict, or a list with one for each event, in order", verdict_schema)}
            if endpoint.has_verdicts
            else {"204": {"description": "The events are queued for Kafka"}}
        )
        operation = {
            "operationId": name,
            "summary": endpoint.summary,
            "parameters": [{"name": "model", "in": "path", "required": True, "schema": model_schema}],
            "requestBody": {"required": True, **_describe_json("An event, or a list of events", body_schema)},
            "responses": responses | {"default": _describe_json("The request was refused", error_schema)},
        }
        paths[f"{MODEL_PATH_PREFIX}{{model}}/{name}"] = {"post": operation}
    for path, summary in PROBE_SUMMARIES.items():
        paths[path] = _describe_text_operation(summary, security=[])
    paths["/readyz"]["get"]["responses"]["503"] = {"description": "The server is shutting down"}
    paths["/metrics"] = _describe_text_operation("Prometheus metrics")
    return {
        "openapi": "3.1.0",
        "info": {"title": "trimtab guard", "version": "1"},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}, {}],
    }


def _describe_json(description: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"description": description, "content": {JSON_CONTENT_TYPE: {"schema": schema}}}


def _describe_text_operation(summary: str, **fields: Any) -> dict[str, Any]:
    response = {"description": HTTPStatus.OK.phrase, "content": {"text/plain": {"schema": {"type": "string"}}}}
    return {"get": {"summary": summary, "responses": {"200": response}, **fields}}
