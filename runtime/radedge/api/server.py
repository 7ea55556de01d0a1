"""The routes of ``radedge api``."""

from __future__ import annotations

import asyncio
import errno
import re
import shutil
import ssl
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

import numpy as np
from aiohttp import BodyPartReader, web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from radedge._version import __version__
from radedge.api import protocol
from radedge.api.metrics import Metrics
from radedge.api.models import Loading, ServedModel
from radedge.api.openapi import DESCRIPTION
from radedge.api.queues import Admission, unavailable
from radedge.api.uploads import UPLOAD, Answer, Upload
from radedge.bundle import Bundle
from radedge.core.volumes import MAX_SLICES
from radedge.errors import InputError, UsageError
from radedge.pipelines.tensors import TensorModel
from radedge.web import TOKEN, Access, HttpError, HttpServer, guard, pieces, read, watched

CONNECTIONS = 512
MAX_FILES = 4 * MAX_SLICES  # The four views of a study, at one file a slice.
PUBLIC = ("/v2/health/live", "/v2/health/ready")  # A supervisor's probe has no token.

_IDLE_SECONDS, _GRACE_SECONDS = 300, 10
_LARGER = "Start the server with a larger --max-size."
_PIECE = 1 << 18
_FLAGS = {"": True, "1": True, "true": True, "0": False, "false": False}
_OPTIONS = ("model", "pictures", "arrays", "view")


@dataclass(frozen=True)
class Limits:
    size: int
    """Bytes of one request, and of all those in one queue."""
    queue: int
    """Requests under way: of files in all, and of tensors for each model."""


class Server(HttpServer):
    def __init__(self, access: Access, port: int, tls: ssl.SSLContext | None = None) -> None:
        super().__init__(access, port, CONNECTIONS, tls)

    @contextmanager
    def serving(
        self, bundles: Sequence[Path], loading: Loading, limits: Limits, scratch: Path
    ) -> Iterator[Sequence[ServedModel]]:
        """Loads the bundles, and then serves them. Uploads lie in ``scratch`` until they are answered."""
        # Every bundle is checked before the first is loaded, which can take minutes.
        names = [Bundle.open(loading.checked_config(path).bundle).manifest.name for path in bundles]
        if len(set(names)) < len(names):
            raise UsageError("Two bundles have the same name, by which clients call them. Serve them apart.")
        with ExitStack() as stack:
            metrics = Metrics()
            models = [stack.enter_context(closing(ServedModel(path, loading, metrics))) for path in bundles]
            api = Api(models, limits, scratch, metrics)
            remedy = f"Send the header 'Authorization: Bearer TOKEN', with the server's {TOKEN}."
            app = web.Application(middlewares=[api.measured, guard(self.access, PUBLIC, remedy)])
            app.add_routes(api.routes())
            with self.running(app, _IDLE_SECONDS, _GRACE_SECONDS):
                yield models


class Api:
    """The handlers. All run on the event loop."""

    def __init__(
        self, models: Sequence[ServedModel], limits: Limits, scratch: Path, metrics: Metrics
    ) -> None:
        self._models = {model.name: model for model in models}
        self._limits, self._scratch, self._metrics = limits, scratch, metrics
        self._files = self._admission("files")
        self._tensors = {name: self._admission(f"tensors of {name}") for name in self._models}

    def routes(self) -> list[web.RouteDef]:
        routes = [
            web.post("/v1/analyse", self.analyse),
            web.get("/v2", self.server_metadata),
            web.get("/v2/health/live", self.live),
            web.get("/v2/health/ready", self.ready),
            web.post("/v2/repository/index", self.index),
            web.post("/v2/repository/models/{model}/load", self.load),
            web.get("/metrics", self.metrics),
            web.get("/openapi.json", self.openapi),
        ]
        for model in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}"):
            routes += [
                web.post(f"{model}/infer", self.infer),
                web.get(model, self.model_metadata),
                web.get(f"{model}/ready", self.model_ready),
                web.get(f"{model}/config", self.model_config),
            ]
        return routes

    @web.middleware
    async def measured(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        started, code = time.perf_counter(), 499  # By nginx's convention, the client has left.
        try:
            response = await handler(request)
            code = response.status
            return response
        finally:
            resource, seconds = request.match_info.route.resource, time.perf_counter() - started
            route = resource.canonical if resource else "other"
            # It is counted once the answer has been sent, so the client does not wait for that.
            asyncio.get_running_loop().call_soon(self._metrics.count_request, route, code, seconds)

    async def analyse(self, request: web.Request) -> web.Response:
        upload, candidates = _options_of(request), self._candidates(request.query.get("model"))
        with self._files.admit(request.content_length) as count:
            async with self._folder() as folder:
                upload = replace(upload, files=await self._receive(request, folder, count))
                path = (await self._answer(upload, candidates)).path
                # A large answer is sent from its file, which outlives its name until aiohttp closes it.
                body = path.open("rb") if path.stat().st_size > _PIECE else path.read_bytes()
        return web.Response(body=body, content_type="application/json")

    async def infer(self, request: web.Request) -> web.Response:
        model = self._model_of(request)
        limit = min(self._limits.size, _tensors_of(model).max_bytes + protocol.MAX_JSON)
        remedy = _LARGER if limit == self._limits.size else "The model takes no larger input."
        with self._tensors[model.name].admit(request.content_length) as count:
            body = await _body_of(request, limit, remedy, count)
            model = self._model_of(request)  # The version may have changed during the upload.
            tensors, about = _tensors_of(model), model.about
            try:
                length = request.headers.get(protocol.HEADER_LENGTH)
                asked = protocol.parse(body, length, tensors.inputs, (*tensors.outputs, protocol.RESULT))
                item = tensors.item(asked.tensors)
            except (UsageError, InputError) as error:
                raise HttpError(HTTPStatus.BAD_REQUEST, str(error)) from None
            try:
                result = await model.current.requests.submit(item)
            except InputError as error:
                # An error, since tensors of zeros could be read as a verdict.
                self._metrics.inputs.labels(model.name, error.status).inc()
                refusal = {"error": f"{error.status}: {error}", "status": error.status}
                return web.json_response(refusal, status=HTTPStatus.UNPROCESSABLE_ENTITY)
        self._metrics.inputs.labels(model.name, "ok").inc()
        content, headers = protocol.encode(asked, result, about)
        return web.Response(body=content, headers=headers)

    async def server_metadata(self, request: web.Request) -> web.Response:
        extensions = ["binary_tensor_data", "model_configuration", "model_repository"]
        return web.json_response({"name": "radedge", "version": __version__, "extensions": extensions})

    async def live(self, request: web.Request) -> web.Response:
        return web.json_response({"live": True})

    async def ready(self, request: web.Request) -> web.Response:
        return _readiness(all(model.current.ready for model in self._models.values()))

    async def model_ready(self, request: web.Request) -> web.Response:
        model = self._model_of(request)
        return _readiness(model.current.ready, name=model.name)

    async def model_metadata(self, request: web.Request) -> web.Response:
        tensors = _tensors_of(model := self._model_of(request))
        return web.json_response(
            {
                "name": model.name,
                "versions": [str(model.number)],
                "platform": f"radedge_{model.pipeline.name}",
                "inputs": protocol.metadata_of(tensors.inputs),
                "outputs": protocol.metadata_of((*tensors.outputs, protocol.RESULT)),
                "parameters": model.about["parameters"],
            }
        )

    async def model_config(self, request: web.Request) -> web.Response:
        tensors = _tensors_of(model := self._model_of(request))
        return web.json_response(
            {
                "name": model.name,
                "platform": f"radedge_{model.pipeline.name}",
                "max_batch_size": 0,  # No tensor has an axis for a batch.
                "input": protocol.config_of(tensors.inputs),
                "output": protocol.config_of((*tensors.outputs, protocol.RESULT)),
            }
        )

    async def index(self, request: web.Request) -> web.Response:
        return web.json_response(list(map(_entry_of, self._models.values())))

    async def load(self, request: web.Request) -> web.Response:
        """A request cannot name a path, so a client cannot make the server run files of its choosing."""
        model = self._model_of(request)
        if (await read(request, _PIECE)).replace(b'"parameters"', b"").strip(b"{:} \t\r\n"):
            reason = "A load takes no parameters. Put the new bundle at the path that the server was given."
            raise HttpError(HTTPStatus.BAD_REQUEST, reason)
        await model.reload()
        return web.json_response(_entry_of(model) | {"parameters": model.about["parameters"]})

    async def metrics(self, request: web.Request) -> web.Response:
        body = generate_latest(self._metrics.registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def openapi(self, request: web.Request) -> web.Response:
        return web.json_response(DESCRIPTION)

    def _admission(self, queue: str) -> Admission:
        admission = Admission(self._limits.queue, self._limits.size)
        self._metrics.under_way.labels(queue).set_function(lambda: admission.requests)
        return admission

    def _named(self, name: str) -> ServedModel:
        if name not in self._models:
            raise HttpError(HTTPStatus.NOT_FOUND, f"There is no such model. Use {' or '.join(self._models)}.")
        return self._models[name]

    def _model_of(self, request: web.Request) -> ServedModel:
        model = self._named(request.match_info["model"])
        if request.match_info.get("version") not in (None, str(model.number)):
            reason = f"{model.name} is at version {model.number}. Name no version to get the current one."
            raise HttpError(HTTPStatus.NOT_FOUND, reason)
        return model

    def _candidates(self, name: str | None) -> list[ServedModel]:
        """The models to offer a file to, in turn, until one finds it of its own kind."""
        if name is not None:
            return [self._named(name)]
        models = list(self._models.values())
        if len({model.pipeline.name for model in models}) < len(models):
            reason = f"Several models take the same images. Add ?model= and {' or '.join(self._models)}."
            raise HttpError(HTTPStatus.BAD_REQUEST, reason)
        return sorted(models, key=lambda model: not model.pipeline.plain_pictures)

    async def _answer(self, upload: Upload, candidates: Sequence[ServedModel]) -> Answer:
        """If no model takes the files, the first says why."""
        answers: list[tuple[ServedModel, Answer]] = []
        for model in candidates:
            try:
                answers.append((model, await model.current.uploads.submit(upload)))
            except UsageError as error:
                raise HttpError(HTTPStatus.BAD_REQUEST, str(error)) from None
            if not answers[-1][1].foreign:
                break
        model, answer = min(answers, key=lambda pair: pair[1].foreign)
        for status, inputs in answer.statuses.items():
            self._metrics.inputs.labels(model.name, status).inc(inputs)
        return answer

    @asynccontextmanager
    async def _folder(self) -> AsyncIterator[Path]:
        try:
            folder = Path(tempfile.mkdtemp(dir=self._scratch))
            try:
                yield folder
            finally:
                # Deleting a volume takes long enough to hold up other callers' frames.
                await asyncio.shield(asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True))
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise unavailable(
                "The server has no room for uploads. Try again, or give it --scratch."
            ) from None

    async def _receive(self, request: web.Request, folder: Path, count: Callable[[int], None]) -> list[Path]:
        """A client's file names may name a patient, so they are never read."""
        paths: list[Path] = []
        async for content in _files_of(request, self._limits.size):
            if len(paths) == MAX_FILES:
                reason = f"The request has over {MAX_FILES:,} files. Send one study at a time."
                raise HttpError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, reason)
            paths.append(folder / f"{UPLOAD}-{len(paths) + 1}")
            with paths[-1].open("wb") as file:
                async for piece in content:
                    count(len(piece))
                    file.write(piece)
        if len(paths) > 1:
            return paths
        if not (paths and paths[0].stat().st_size):
            reason = "The request has no file. Send its bytes as the body: curl --data-binary @FILE."
            raise HttpError(HTTPStatus.BAD_REQUEST, reason)
        return [paths[0].rename(folder / UPLOAD)]


async def _body_of(request: web.Request, limit: int, remedy: str, count: Callable[[int], None]) -> memoryview:
    """In one allocation if its length is declared, as growing a buffer costs a large frame milliseconds."""
    body, size = np.empty(0, np.uint8), 0
    async for piece in pieces(request, limit, remedy):
        count(len(piece))
        if not size and request.content.at_eof():
            return memoryview(piece)
        if size + len(piece) > len(body):  # A chunked or compressed one grows.
            larger = np.empty(max(request.content_length or 0, 2 * size + len(piece)), np.uint8)
            larger[:size], body = body[:size], larger
        body.data[size : size + len(piece)] = piece
        size += len(piece)
    return body.data[:size]


async def _files_of(request: web.Request, limit: int) -> AsyncIterator[AsyncIterator[bytes]]:
    """The body, or each part of a multipart one. Each must be read to its end before the next."""
    if not request.content_type.startswith("multipart/"):
        yield pieces(request, limit, _LARGER)
        return
    malformed = HttpError(
        HTTPStatus.BAD_REQUEST, "The multipart body is malformed. Send a part for each file."
    )

    async def content_of(part: BodyPartReader) -> AsyncIterator[bytes]:
        while not part.at_eof():
            try:
                piece = await watched(request, partial(part.read_chunk, _PIECE), limit, _LARGER)
            except (ValueError, AssertionError):
                raise malformed from None
            yield piece

    try:
        reader = await request.multipart()
        while (part := await watched(request, reader.next, limit, _LARGER)) is not None:
            if not isinstance(part, BodyPartReader):
                raise malformed
            yield content_of(part)
    except (ValueError, AssertionError, RuntimeError):
        raise malformed from None


def _options_of(request: web.Request) -> Upload:
    """An upload with no files yet. An option that is misspelt is refused, and not passed over."""
    query = request.query
    flags = [_FLAGS.get(query.get(name, "0").lower()) for name in ("pictures", "arrays")]
    view = query["view"].lower() if "view" in query else None
    if not set(query) <= set(_OPTIONS):
        reason = f"There is no such option. The options are {', '.join(_OPTIONS)}."
    elif None in flags:
        reason = "pictures and arrays must be true or false."
    elif view is not None and not re.fullmatch(r"[lr][a-z]{2,5}\d?", view):
        reason = "view must be a side and a view, such as lcc or rmlo."
    else:
        return Upload((), bool(flags[0]), bool(flags[1]), view)
    raise HttpError(HTTPStatus.BAD_REQUEST, reason)


def _tensors_of(model: ServedModel) -> TensorModel:
    if model.current.tensors is None:
        raise HttpError(HTTPStatus.NOT_FOUND, f"{model.name} takes no tensors. Send files to /v1/analyse.")
    return model.current.tensors


def _entry_of(model: ServedModel) -> dict[str, Any]:
    state = "READY" if model.current.ready else "UNAVAILABLE"
    return {"name": model.name, "version": str(model.number), "state": state}


def _readiness(ready: bool, **more: str) -> web.Response:
    status = HTTPStatus.OK if ready else HTTPStatus.SERVICE_UNAVAILABLE
    return web.json_response({**more, "ready": ready}, status=status)
