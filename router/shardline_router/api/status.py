"""Routes about the server itself: /health, /live, /info and /version."""

from importlib.metadata import version

from aiohttp import web
from msgspec import Struct

from shardline_router.api.http import PIPELINE, json_reply

VERSION = version("shardline")

routes = web.RouteTableDef()


@routes.get("/")
@routes.get("/health")
async def health(request: web.Request) -> web.Response:
    request.app[PIPELINE].check_ready()
    return web.Response()


@routes.get("/live")
async def live(request: web.Request) -> web.Response:
    return web.Response()


class Version(Struct):
    version: str


@routes.get("/version")
async def own_version(request: web.Request) -> web.Response:
    return json_reply(Version(VERSION))


class Info(Struct):
    """The model, and the limits in force."""

    model_id: str
    model_sha: str | None
    model_pipeline_tag: str | None
    model_dtype: str
    model_device_type: str
    max_concurrent_requests: int
    max_best_of: int
    max_stop_sequences: int
    max_input_tokens: int
    max_total_tokens: int
    validation_workers: int
    max_client_batch_size: int
    router: str
    version: str
    sha: str | None
    docker_label: str | None
    adapters: list[str]
    model_version: str
    adapter_versions: dict[str, str]
    self_check: str
    decisions: list[dict[str, str]]


@routes.get("/info")
async def info(request: web.Request) -> web.Response:
    pipeline = request.app[PIPELINE]
    model, config = pipeline.model(), pipeline.config
    return json_reply(
        Info(
            model_id=model.id,
            model_sha=model.sha,
            model_pipeline_tag=model.pipeline_tag,
            model_dtype=model.dtype,
            model_device_type=model.device,
            max_concurrent_requests=config.most_places,
            max_best_of=config.max_best_of,
            max_stop_sequences=config.max_stop_sequences,
            max_input_tokens=model.max_input_tokens,
            max_total_tokens=model.max_total_tokens,
            validation_workers=config.validation_workers,
            max_client_batch_size=config.max_client_batch_size,
            router="text-generation-router",  # clients tell TGI's dialect by this
            version=VERSION,
            sha=None,
            docker_label=None,
            adapters=[*model.adapters],
            model_version=model.weights,
            adapter_versions=model.adapters,
            self_check=model.self_check,
            decisions=model.decisions,
        )
    )
