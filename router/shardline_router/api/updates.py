"""The routes of --update-root, as vLLM and SGLang spell them: adapters, weights, and pausing."""

import asyncio
import os
from pathlib import Path
from typing import Annotated, Any, ClassVar

from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import Meta, Struct

from shardline_router.api.bodies import read_body
from shardline_router.api.http import PIPELINE, error_body, json_reply
from shardline_router.api.openai.body import PLACEHOLDER_MODELS
from shardline_router.api.openai_errors import UnknownModel
from shardline_router.api.undeclared import Accounted, refused
from shardline_router.config import RouterConfig
from shardline_router.errors import GenerationFailed, Invalid, NotFound, UpdateRefused

Name = Annotated[str, Meta(min_length=1, max_length=256)]
Place = Annotated[str, Meta(min_length=1, max_length=700)]
NCCL_PATHS = (
    *"/init_weight_transfer_engine /start_weight_update /update_weights".split(),
    *"/finish_weight_update /init_weights_update_group /update_weights_from_distributed".split(),
    "/get_world_size",
)
POLL_S = 0.02

routes = web.RouteTableDef()


class UnloadBody(Accounted):
    HARMLESS: ClassVar = frozenset(["lora_int_id"])

    lora_name: Name


class LoadBody(UnloadBody):
    HARMLESS: ClassVar = frozenset(["is_3d_lora_weight", "pinned"])  # the files show the first

    lora_path: Place
    load_inplace: bool | None = None


class WeightsBody(Accounted):
    REFUSED: ClassVar = refused(
        "abort_all_requests weight_version keep_pause is_async", load_format="auto"
    )
    HARMLESS: ClassVar = frozenset(
        "flush_cache torch_empty_cache recapture_cuda_graph token_step".split()
    )

    model_path: Place


class Done(Struct, omit_defaults=True):
    success: bool
    message: str
    version: str | None = None


class Paused(Struct):
    is_paused: bool


class ServerInfo(Struct):
    """The part of vLLM's that trainers read."""

    vllm_config: dict[str, Any]


@routes.post("/v1/load_lora_adapter")
async def load_adapter(request: web.Request) -> web.Response:
    pipeline, body = request.app[PIPELINE], await read_body(request, LoadBody)
    model, name = pipeline.model(), body.lora_name
    if name in (*model.known_ids, *model.names, *PLACEHOLDER_MODELS):
        raise Invalid(f"`lora_name` cannot be {name!r}, which in a request means the base model.")

    def require_free() -> None:
        if name in pipeline.model().adapters and not body.load_inplace:
            raise UpdateRefused(f"There is an adapter {name!r}. To replace it, set `load_inplace`.")

    path = _absolute(body.lora_path, pipeline.config)
    version = await asyncio.shield(pipeline.fleet.updates.load_adapter(name, path, require_free))
    return json_reply(Done(True, f"The adapter {name!r} is loaded.", version))


@routes.post("/v1/unload_lora_adapter")
async def unload_adapter(request: web.Request) -> web.Response:
    pipeline, name = request.app[PIPELINE], (await read_body(request, UnloadBody)).lora_name
    if name not in pipeline.model().adapters:
        raise UnknownModel(f"There is no adapter {name!r}.")
    await asyncio.shield(pipeline.fleet.updates.unload_adapter(name))
    pipeline.metrics.keep_adapters(pipeline.model().adapters)
    return json_reply(Done(True, f"The adapter {name!r} is unloaded."))


@routes.post("/update_weights_from_disk")
async def update_weights(request: web.Request) -> web.Response:
    pipeline, body = request.app[PIPELINE], await read_body(request, WeightsBody)
    try:
        path = _absolute(body.model_path, pipeline.config)
        version = await asyncio.shield(pipeline.fleet.updates.load_weights(path))
    except UpdateRefused as error:
        content = {"success": False, "message": str(error), **error_body(error)}
        return json_reply(content, status=error.status)
    return json_reply(Done(True, "New requests get the new weights.", version))


@routes.post("/pause")
async def pause(request: web.Request) -> web.Response:
    dispatcher = request.app[PIPELINE].dispatcher
    usual = "wait" if _switch(request, "wait_for_inflight_requests", False) else "abort"
    mode, clears = request.query.get("mode", usual), _switch(request, "clear_cache", True)
    if mode not in ("abort", "wait", "keep"):
        raise Invalid("`mode` must be abort, wait or keep.")
    if mode == "abort":
        dispatcher.fail_all(GenerationFailed("it was aborted by /pause."), spares_queue=True)
    dispatcher.pause(takes_back=mode == "keep")
    while any(lane.jobs for lane in dispatcher.lanes) and dispatcher.is_paused:  # noqa: ASYNC110
        await asyncio.sleep(POLL_S)
    if clears:
        await request.app[PIPELINE].fleet.updates.reset_prefix_caches()
    return json_reply(Paused(dispatcher.is_paused))


@routes.post("/resume")
async def resume(request: web.Request) -> web.Response:
    request.app[PIPELINE].dispatcher.resume()
    return json_reply(Paused(False))


@routes.get("/is_paused")
async def is_paused(request: web.Request) -> web.Response:
    return json_reply(Paused(request.app[PIPELINE].dispatcher.is_paused))


@routes.post("/reset_prefix_cache")
async def reset_prefix_cache(request: web.Request) -> web.Response:
    if _switch(request, "reset_running_requests", False):
        raise Invalid("`reset_running_requests` is not supported. Use /pause?mode=keep.")
    await request.app[PIPELINE].fleet.updates.reset_prefix_caches()
    return json_reply(Done(True, "The prefix cache is empty."))


@routes.get("/server_info")
async def server_info(request: web.Request) -> web.Response:
    pipeline = request.app[PIPELINE]
    model = pipeline.model()
    settings = {
        "model_config": {
            "model": model.id,
            "dtype": f"torch.{model.dtype}",
            "max_model_len": model.max_total_tokens,
            "logprobs_mode": pipeline.config.logprobs_mode,
            "return_sampling_mask": False,
        },
        "lora_config": {"max_lora_rank": model.max_lora_rank, "max_loras": model.max_loras},
        # Above 1, it tells a trainer that an adapter would reach only one replica.
        "parallel_config": {"data_parallel_size": 1},
        "weight_transfer_config": None,
    }
    return json_reply(ServerInfo(settings))


PATHS = [each.path for each in routes if isinstance(each, web.RouteDef)]


def add_routes(app: web.Application, config: RouterConfig) -> None:
    @web.middleware
    async def explain_absent(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path in NCCL_PATHS:
            raise UpdateRefused(
                "Weight transfer over NCCL is not supported. Train a LoRA adapter, or save the "
                "weights under --update-root and call /update_weights_from_disk."
            )
        if request.path in PATHS and not config.update_root:
            raise NotFound("This route is off. Start the server with --update-root DIR.")
        return await handler(request)

    app.middlewares.append(explain_absent)
    app.add_routes(routes if config.update_root else [])


def _absolute(text: str, config: RouterConfig) -> str:
    """A relative path is from the root, unless it leads there from where the server was started.

    The shards judge it, since the links are on their hosts.
    """
    assert config.update_root
    typed = Path(os.path.abspath(text))  # noqa: PTH100 (Path's would follow links)
    return str(
        typed if typed.is_relative_to(config.update_root) else Path(config.update_root, text)
    )


def _switch(request: web.Request, name: str, usual: bool) -> bool:
    if (text := request.query.get(name, str(usual)).lower()) not in ("true", "false", "1", "0"):
        raise Invalid(f"`{name}` must be true or false.")
    return text in ("true", "1")
