"""The OpenAPI description that ``/openapi.json`` gives. A test holds it to the routes."""

from __future__ import annotations

from typing import Any

from radedge._version import __version__
from radedge.api.protocol import HEADER_LENGTH
from radedge.core.results import STATUSES

Json = dict[str, Any]

_TEXT, _NUMBER, _INTEGER, _FLAG, _OBJECT = (
    {"type": name} for name in ("string", "number", "integer", "boolean", "object")
)
_BYTES = {"type": "string", "format": "binary"}


def _ref(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


def _list(items: Json) -> Json:
    return {"type": "array", "items": items}


def _object(required: Json, optional: Json | None = None) -> Json:
    return {"type": "object", "required": list(required), "properties": required | (optional or {})}


def _said(schema: Json, description: str) -> Json:
    return schema | {"description": description}


def _json(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}


def _parameter(name: str, place: str, schema: Json, description: str) -> Json:
    return {
        "name": name,
        "in": place,
        "required": place == "path",
        "schema": schema,
        "description": description,
    }


def _operation(name: str, summary: str, content: Json, *errors: int, **more: Any) -> Json:
    responses = {
        str(code): {"description": _ERRORS[code], "content": _json(_ref("Error"))} for code in sorted(errors)
    }
    responses["200"] = {"description": "Done.", "content": content}
    responses["default"] = {
        "description": "401: the token is missing or wrong. 403: the Host or the Origin is not the server's.",
        "content": _json(_ref("Error")),
    }
    return {"operationId": name, "summary": summary, "responses": responses, **more}


def _readiness(name: str, summary: str, *errors: int, **more: Any) -> Json:
    content = _json(_object({"ready": _FLAG}))
    operation = _operation(name, summary, content, *errors, **more)
    operation["responses"]["503"] = {"description": "A worker or the device has failed.", "content": content}
    return operation


_ERRORS = {
    400: "The request is malformed, or the new bundle is unusable.",
    404: "There is no such model or version.",
    413: "The body is larger than --max-size.",
    422: "The input has no verdict. Its status is declined or failed.",
    503: "The queue is full, or the machine has failed. The input is not at fault: send it again.",
}
_BOX = _said(_list(_INTEGER), "x0, y0, x1, y1 in stored pixels. The ends are exclusive.")
_PROBABILITIES = {"type": "object", "additionalProperties": _NUMBER}
_SPEC = {"name": _TEXT, "datatype": _TEXT, "shape": _list(_INTEGER)}
_SCHEMAS = {
    "Error": _object({"error": _TEXT}, {"status": _TEXT}),
    "Line": _said(
        _object(
            {
                "source": _said(_TEXT, "upload, or for the Nth of several parts, upload-N."),
                "status": _said(_TEXT | {"enum": list(STATUSES)}, "Only ok has a verdict."),
            },
            {
                "reason": _said(_TEXT, "Why there is no verdict."),
                "frame": _INTEGER,
                "decides": _said(_FLAG, "In a clip, this frame's verdict is the clip's."),
                "label": _TEXT,
                "probabilities": _PROBABILITIES,
                "roi": _object({"box": _BOX}),
                "words": _list(_object({"id": _INTEGER, "weight": _NUMBER})),
                "slices": _INTEGER,
                "findings": _list(_ref("Finding")),
                "notes": _list(_TEXT),
                "bundle": _object({"name": _TEXT, "hash": _TEXT}),
                "picture": _said(_TEXT, "A PNG file, as a data URL."),
                "pictures": _said(_list(_TEXT), "A PNG file for each finding, as data URLs."),
                "arrays": _said(_TEXT, "A NumPy .npz file, as a data URL."),
            },
        ),
        "A line of results.jsonl, for an ultrasound frame or a tomosynthesis volume. It has further keys.",
    ),
    "Finding": _object(
        {"box": _BOX, "slice": _INTEGER, "slice_range": _list(_INTEGER), "score": _NUMBER, "label": _TEXT},
        {"probabilities": _PROBABILITIES, "prototypes": _list(_OBJECT)},
    ),
    "TensorMetadata": _object(_SPEC),
    "Tensor": _object(
        _SPEC,
        {
            "data": _said(_list({}), "The values, row by row, unless they are binary."),
            "parameters": _said(_OBJECT, "binary_data_size is the length of its binary data."),
        },
    ),
    "InferenceRequest": _object(
        {"inputs": _list(_ref("Tensor"))},
        {
            "id": _TEXT,
            "outputs": _said(_list(_object({"name": _TEXT}, {"parameters": _OBJECT})), "By default, all."),
            "parameters": _said(_OBJECT, "binary_data_output asks for every output in binary."),
        },
    ),
    "InferenceResponse": _object(
        {"model_name": _TEXT, "model_version": _TEXT, "outputs": _list(_ref("Tensor"))},
        {"id": _TEXT, "parameters": _said(_OBJECT, "The bundle, device, engine and precision that ran.")},
    ),
    "Model": _object({"name": _TEXT, "version": _TEXT, "state": _TEXT}),
}
_MODEL = _parameter("model", "path", _TEXT, "The name of the bundle that the server was started with.")
_VERSION = _parameter("version", "path", _TEXT, "The current version. It starts at 1.")
_WITH_BINARY = {"application/octet-stream": {"schema": _said(_BYTES, "The JSON, and then each tensor.")}}

_ANALYSE = _operation(
    "analyse",
    "Analyse a file, or the files of a series. An input with no verdict gets a line that says why.",
    _json(_list(_ref("Line"))),
    *(400, 404, 413, 503),
    parameters=[
        _parameter(
            "model", "query", _TEXT, "By default DICOM goes by its header, and the rest to ultrasound."
        ),
        _parameter("pictures", "query", _FLAG, "Add the explanations' pictures."),
        _parameter("arrays", "query", _FLAG, "Add each ultrasound frame's arrays."),
        _parameter(
            "view", "query", _TEXT, "A volume's side and view, such as lcc, in place of its header's."
        ),
    ],
    requestBody={
        "required": True,
        "content": {
            "application/octet-stream": {"schema": _BYTES},
            "multipart/form-data": {"schema": _object({"file": _list(_BYTES)})},
        },
    },
)


def _model_paths(path: str, suffix: str, parameters: list[Json]) -> Json:
    tensors = _list(_ref("TensorMetadata"))
    metadata = {
        "name": _TEXT,
        "versions": _list(_TEXT),
        "platform": _TEXT,
        "inputs": tensors,
        "outputs": tensors,
    }
    infer = _operation(
        f"infer{suffix}",
        "Analyse one raw frame or volume. Concurrent frames are batched.",
        _json(_ref("InferenceResponse")) | _WITH_BINARY,
        *(400, 404, 413, 422, 503),
        parameters=[_parameter(HEADER_LENGTH, "header", _INTEGER, "Of the JSON, if binary data follow it.")],
        requestBody={"required": True, "content": _json(_ref("InferenceRequest")) | _WITH_BINARY},
    )
    items = {
        "": {
            "get": _operation(f"modelMetadata{suffix}", "A model's tensors.", _json(_object(metadata)), 404)
        },
        "/config": {"get": _operation(f"modelConfig{suffix}", "The same, as Triton's.", _json(_OBJECT), 404)},
        "/ready": {"get": _readiness(f"modelReady{suffix}", "Whether a model can answer.", 404)},
        "/infer": {"post": infer},
    }
    return {path + end: item | {"parameters": parameters} for end, item in items.items()}


DESCRIPTION: Json = {
    "openapi": "3.0.3",
    "info": {
        "title": "radedge",
        "version": __version__,
        "description": "For research use only. /v2 is the Open Inference Protocol.",
    },
    "security": [{}, {"token": []}],
    "paths": {
        "/v1/analyse": {"post": _ANALYSE},
        "/v2": {"get": _operation("serverMetadata", "The server's version and extensions.", _json(_OBJECT))},
        "/v2/health/live": {
            "get": _operation("live", "Whether the server runs.", _json(_OBJECT), security=[])
        },
        "/v2/health/ready": {"get": _readiness("ready", "Whether every model can answer.", security=[])},
        **_model_paths("/v2/models/{model}", "", [_MODEL]),
        **_model_paths("/v2/models/{model}/versions/{version}", "OfVersion", [_MODEL, _VERSION]),
        "/v2/repository/index": {"post": _operation("index", "The models.", _json(_list(_ref("Model"))))},
        "/v2/repository/models/{model}/load": {
            "post": _operation(
                "load",
                "Take up the bundle that is now at the model's path. If it fails, the old one stays.",
                _json(_ref("Model")),
                *(400, 404, 503),
                parameters=[_MODEL],
            )
        },
        "/metrics": {"get": _operation("metrics", "Prometheus metrics.", {"text/plain": {"schema": _TEXT}})},
        "/openapi.json": {"get": _operation("openapi", "This description.", _json(_OBJECT))},
    },
    "components": {"schemas": _SCHEMAS, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
}
