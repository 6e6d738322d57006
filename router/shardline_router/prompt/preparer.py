"""Turn a prompt and its parameters into a request that the shard is sure to accept."""

import asyncio
import secrets
from array import array
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import compress
from typing import TypeVar

from msgspec.structs import replace

from shardline_router.config import RouterConfig
from shardline_router.errors import Invalid, TooLong
from shardline_router.generation import (
    ChatPrompt,
    Grammar,
    IdsPrompt,
    Parameters,
    Prompt,
    Request,
    TextPrompt,
)
from shardline_router.model import ServedModel
from shardline_router.pacing import PACE
from shardline_router.prompt.conversation import write_chat
from shardline_router.prompt.encoder import Stretch
from shardline_router.prompt.formats import Layout
from shardline_router.prompt.grammar import check_grammar
from shardline_router.prompt.lark import reply_grammar
from shardline_router.prompt.schemas import closed_grammar
from shardline_router.telemetry.calls import CALL

T = TypeVar("T")

# TGI checks only this much of max_new_tokens against the context, and its clients rely on that to
# ask for "as many as fit" with a large number.
CHECKED_NEW_TOKENS = 1024
MAX_BANNED_IDS = 1024  # as in shard.proto
NEWER_FIELDS = (
    "stop_token_ids min_new_tokens allowed_token_ids bad_words cache_salt priority".split()
)


class Preparer:
    def __init__(self, config: RouterConfig) -> None:
        self._config = config
        self._workers = ThreadPoolExecutor(config.validation_workers, "tokenizer")

    async def prepare(self, model: ServedModel, prompt: Prompt, parameters: Parameters) -> Request:
        if parameters.grammar:
            grammar = await self.in_worker(closed_grammar, parameters.grammar)
            parameters = replace(parameters, grammar=grammar)
        layout, loosen = Layout(), None
        if isinstance(prompt, ChatPrompt):
            text, layout = await self.in_worker(write_chat, model, prompt)
            if prompt.tools or parameters.grammar or prompt.most_thought:
                write = partial(
                    reply_grammar, layout, prompt.tools, parameters.grammar, prompt.most_thought
                )
                parameters = replace(parameters, grammar=await self.in_worker(write))
                loosen = partial(write, has_limits=False) if prompt.tools else None
        self._check_parameters(model, parameters)
        if parameters.bad_words:
            banned = await self.in_worker(_spellings, model, parameters.bad_words)
            parameters = replace(parameters, banned=banned)
        if layout.banned_ids:
            parameters = replace(parameters, banned=[*parameters.banned, layout.banned_ids[:1]])
        if not parameters.ignore_eos and (layout.end_ids or layout.end_texts):
            parameters = replace(
                parameters,
                stop_token_ids=[*parameters.stop_token_ids, *layout.end_ids][:MAX_BANNED_IDS],
                stop=[*parameters.stop, *layout.end_texts],
            )

        ids: Sequence[int]
        limit = model.max_input_tokens
        if (truncate := prompt.truncate) == -1:
            truncate = max(1, min(limit, model.max_total_tokens - (parameters.max_new_tokens or 1)))
        if truncate is not None and truncate > limit:
            raise Invalid(f"`truncate` is {truncate}, but must be <= {limit}.")
        if isinstance(prompt, IdsPrompt):
            if len(ids := prompt.ids[-truncate:] if truncate else prompt.ids) > limit:
                raise _too_long(len(ids), limit)
        else:
            text = prompt.text if isinstance(prompt, TextPrompt) else text
            ids = await self._encode(model, text, prompt.adds_special_tokens, truncate)

        if not ids:
            raise Invalid("the prompt holds no tokens.")
        if (largest := max(ids)) >= model.vocab_size:
            raise Invalid(
                f"the prompt has the token {model.encoder.spelling(largest)!r} (id {largest}), "
                f"which is beyond the model's {model.vocab_size} embeddings."
            )
        room = model.max_total_tokens - len(ids)
        wanted = parameters.max_new_tokens or room
        if min(wanted, CHECKED_NEW_TOKENS) > room:
            raise TooLong(
                f"the prompt ({len(ids)} tokens) plus `max_new_tokens` or `max_tokens` ({wanted}) "
                f"must be <= {model.max_total_tokens}. Shorten the prompt, or ask for {room} "
                "tokens or fewer.",
                len(ids) + wanted,
                model.max_total_tokens,
            )
        if parameters.min_new_tokens > min(wanted, room):
            raise Invalid(f"`min_tokens` must be <= {min(wanted, room)}, the most that may follow.")
        if parameters.grammar:
            usable = await self._usable(parameters.grammar, loosen)
            parameters = replace(parameters, grammar=usable)
        # Chosen here, so that any shard can resume the request.
        if parameters.sampling.seed is None:
            sampling = replace(parameters.sampling, seed=secrets.randbits(64))
            parameters = replace(parameters, sampling=sampling)
        versions = model.versions_for(parameters.adapter)
        return Request(
            array("I", ids), min(wanted, room), parameters, layout=layout, versions=versions
        )

    async def _usable(
        self, grammar: Grammar, loosen: Callable[[], Grammar | None] | None
    ) -> Grammar:
        """One odd pattern or bound must not make every tool unusable."""
        try:
            await check_grammar(grammar, call.client if (call := CALL.get(None)) else "")
        except Invalid:
            if not loosen or (looser := await self.in_worker(loosen)) in (None, grammar):
                raise
            assert looser
            return await self._usable(looser, None)
        return grammar

    async def in_worker(self, work: Callable[..., T], *arguments: object) -> T:
        if (pace := PACE.get(None)) and pace.is_costly:
            return await pace.in_thread(work, *arguments)
        return await asyncio.get_running_loop().run_in_executor(self._workers, work, *arguments)

    async def stretches(self, model: ServedModel, text: str) -> AsyncIterator[Stretch]:
        """One task for each, so that a long text takes turns with others, and can be abandoned.

        Tokens past what the model can take, which `truncate` allows, are costly work.
        """
        run: Callable[..., Awaitable[Stretch | None]]
        run = partial(asyncio.get_running_loop().run_in_executor, self._workers)
        stretches, pace = model.encoder.stretches(text), PACE.get(None)
        left = model.max_input_tokens
        while stretch := await run(next, stretches, None):
            yield stretch
            if (left := left - len(stretch.ids)) < 0 and pace:
                run = pace.in_thread

    async def _encode(
        self, model: ServedModel, text: str, adds_special_tokens: bool, truncate: int | None
    ) -> list[int]:
        leading = model.encoder.leading_ids * adds_special_tokens
        trailing = model.encoder.trailing_ids * adds_special_tokens
        limit, num_added = model.max_input_tokens, len(leading) + len(trailing)
        ids: deque[int] = deque(maxlen=truncate and max(1, truncate - num_added))
        async for stretch in self.stretches(model, text):
            ids += stretch.ids
            if truncate is None and len(ids) + num_added > limit:
                raise _too_long(len(ids) + num_added, limit, " or more")
        return [*leading, *ids, *trailing][-(truncate or limit) :]

    def _check_parameters(self, model: ServedModel, parameters: Parameters) -> None:
        config = self._config
        if parameters.adapter not in ("", *model.adapters):
            raise Invalid(
                f"there is no adapter {parameters.adapter[:100]!r}. This server has "
                f"{', '.join(model.adapters) or 'none'}."
            )
        if parameters.grammar and config.disable_grammar_support:
            raise Invalid("grammars and tools are switched off, by --disable-grammar-support.")
        if parameters.grammar and parameters.ignore_eos:
            raise Invalid("`ignore_eos` cannot go with a grammar or tools, which decide the end.")
        for name, ids in (
            ("logit_bias", parameters.sampling.logit_bias),
            ("stop_token_ids", parameters.stop_token_ids),
            ("allowed_token_ids", parameters.allowed_token_ids),
        ):
            if (largest := max(ids or [0])) >= model.vocab_size:
                raise Invalid(
                    f"`{name}` has the id {largest}, but ids must be < {model.vocab_size}."
                )
        if not model.takes_bans:  # and would pass over them
            own = parameters.sampling.min_p, *(getattr(parameters, name) for name in NEWER_FIELDS)
            for name in compress(("min_p", *NEWER_FIELDS), own):
                raise Invalid(f"`{name}` needs newer shards than this server has. Leave it out.")
        if len(parameters.stop) > config.max_stop_sequences:
            raise Invalid(
                f"`stop` has {len(parameters.stop)} sequences, but can have at most "
                f"{config.max_stop_sequences}."
            )
        if parameters.top_n_tokens > config.max_top_n_tokens:
            raise Invalid(
                f"`top_n_tokens`, `top_logprobs` or `logprobs` is {parameters.top_n_tokens}, but "
                f"must be <= {config.max_top_n_tokens}."
            )


def _too_long(length: int, limit: int, or_more: str = "") -> TooLong:
    cause = f"the prompt must have at most {limit} tokens, but has {length}{or_more}. Shorten it."
    return TooLong(cause, length, limit)


def _spellings(model: ServedModel, words: Sequence[str]) -> list[tuple[int, ...]]:
    """Of each word at the start of a text, and after a space."""
    texts = (space + word.lstrip() for word in words for space in ("", " "))
    found = [*dict.fromkeys(tuple(model.encoder.encode(text)) for text in texts)]
    if (count := sum(map(len, found))) > MAX_BANNED_IDS:
        raise Invalid(f"`bad_words` make {count} tokens, and the limit is {MAX_BANNED_IDS}.")
    return found
