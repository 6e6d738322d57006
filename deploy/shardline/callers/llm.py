"""Generate from Python, with no server to run."""

import asyncio
import os
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any, cast

import msgspec

from shardline.arguments import from_keywords
from shardline.callers.servers import (
    AT_ONCE,
    Json,
    RequestFailed,
    Server,
    message_of,
    with_private_server,
)
from shardline_router.api.openai import ChatBody, CompletionBody

Message = Mapping[str, Any]


@dataclass(frozen=True)
class Result:
    text: str
    token_ids: list[int]
    logprobs: list[float]  # of each of those
    prompt_token_ids: list[int]
    finish_reason: str
    reasoning: str | None
    tool_calls: list[Json]
    choice: Json  # all that the route says of it, such as `prompt_logprobs`


class LLM:
    """A model in processes of its own. `settings` are named as the flags of `shardline serve` are.

    Raises UsageError for a bad setting, and Refusal for a model that cannot start.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: object) -> None:
        given = from_keywords({"model_id": os.fspath(model), **settings}, os.environ)
        self._keeper = _Keeper({"log_level": "warn"} | given)
        self._close = weakref.finalize(self, self._keeper.close)
        try:
            self._keeper.started.result()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._close()

    def generate(
        self, prompts: str | Iterable[str | Sequence[int]], temperature: float = 0, **fields: Any
    ) -> list[Result]:
        """Each prompt is a text or its ids. `fields` are those of /v1/completions.

        Raises RequestFailed for the first that is refused or fails.
        """
        fields = _checked(CompletionBody, {"temperature": temperature, "logprobs": 0} | fields)
        each = [prompts] if isinstance(prompts, str) else prompts
        return self._run("/v1/completions", [fields | {"prompt": [prompt]} for prompt in each])

    def chat(
        self,
        chats: Sequence[Message] | Iterable[Sequence[Message]],
        temperature: float = 0,
        **fields: Any,
    ) -> list[Result]:
        """One list of messages, or several. `fields` are those of /v1/chat/completions."""
        fields = _checked(ChatBody, {"temperature": temperature, "logprobs": True} | fields)
        listed = [*chats]
        each = [listed] if listed and isinstance(listed[0], Mapping) else listed
        return self._run("/v1/chat/completions", [fields | {"messages": own} for own in each])

    def _run(self, path: str, bodies: Sequence[Json]) -> list[Result]:
        if not self._close.alive:
            raise RequestFailed("This LLM has been closed.")
        return self._keeper.run(path, bodies)


class _Keeper:
    """The thread whose loop supervises the processes, and calls them."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.started, self._ended = Future[Server](), Future[None]()
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(with_private_server(given, self._hold))
        self._thread = threading.Thread(target=self._live, name="shardline", daemon=True)
        self._thread.start()

    def run(self, path: str, bodies: Sequence[Json]) -> list[Result]:
        if not self._ended.done():
            work = _answer_all(self.started.result(), path, bodies)
            answers = asyncio.run_coroutine_threadsafe(work, self._loop)
            try:
                wait([cast(Future[Any], answers), self._ended], return_when=FIRST_COMPLETED)
                if answers.done():
                    return answers.result()
            finally:
                answers.cancel()  # as at Ctrl-C
        raise self._ended.exception() or RequestFailed("This LLM has been closed.")

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._task.cancel)
        if threading.current_thread() is not self._thread:  # the collector runs in any
            self._thread.join()
            self._loop.close()

    async def _hold(self, server: Server) -> None:
        self.started.set_result(server)
        await asyncio.Event().wait()

    def _live(self) -> None:
        try:
            self._loop.run_until_complete(self._task)
        except asyncio.CancelledError:
            self._ended.set_result(None)
        except Exception as error:
            self._ended.set_exception(error)
            if not self.started.done():
                self.started.set_exception(error)


def _checked(body: type[ChatBody | CompletionBody], fields: Json) -> Json:
    """The server would only log a misspelt field."""
    known = {*body.__struct_fields__, *body.REFUSED, *body.HARMLESS} - {"prompt", "messages"}
    if unknown := sorted(fields.keys() - known):
        raise TypeError(f"There is no field {unknown[0]!r}.")
    if fields.get("stream") or fields.get("n") not in (None, 1):
        raise ValueError("Each prompt gets one whole result, so leave out `stream` and `n`.")
    return fields | {"return_token_ids": True}


async def _answer_all(server: Server, path: str, bodies: Sequence[Json]) -> list[Result]:
    waiting, results = enumerate(bodies), dict[int, Result]()

    async def take_turns() -> None:
        for index, body in waiting:
            status, reply = await server.answer(path, msgspec.json.encode(body))
            if status != 200:
                raise RequestFailed(f"Prompt {index}: {message_of(reply)}")
            results[index] = _result(reply)

    tasks = [asyncio.create_task(take_turns()) for _ in bodies[:AT_ONCE]]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    return [results[index] for index in range(len(bodies))]


def _result(reply: Json) -> Result:
    """A chat has the prompt's parts beside its choices."""
    own = {key: value for key, value in reply.items() if key.startswith("prompt_")}
    own |= reply["choices"][0]
    message, scores, ids = own.get("message", {}), own["logprobs"] or {}, own["token_ids"]
    logprobs = scores.get("token_logprobs") or [t["logprob"] for t in scores.get("content") or ()]
    return Result(
        own.get("text") or message.get("content") or "",
        ids,
        logprobs[len(logprobs) - len(ids) :],  # with `echo`, the prompt's come first
        own["prompt_token_ids"],
        own["finish_reason"],
        message.get("reasoning"),
        message.get("tool_calls") or [],
        own,
    )
