"""Keep a request's output within a grammar, without making any other request wait for that."""

import asyncio
import json
import threading
from collections.abc import Callable, Coroutine, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import numpy as np
from llguidance import LLTokenizer
from numpy.typing import NDArray

from shardline_proto.grammars import Trials, compile_source, try_out
from shardline_proto.shard_pb2 import Grammar
from shardline_proto.turns import Turns
from shardline_shard.base.errors import ErrorCode, RequestError
from shardline_shard.sampling.masks import Masks, invalid

MAX_ADDED_TOKENS = 4096

_QUICK = Turns(2, "grammar")  # for the first masks of grammars that are not known to be costly
_SLOW = Turns(2, "slow-grammar")


class Grammars:
    """Compiles in threads of its own, so that neither a step nor a call waits for it."""

    def __init__(self, tokenizer_json: str, vocab_size: int, eos_ids: Sequence[int]) -> None:
        self._trials = Trials(try_out)
        _loop()  # so that no two threads race to start it
        reader = ThreadPoolExecutor(1, "grammar-tokenizer")
        self._tokenizer = reader.submit(_read_tokenizer, tokenizer_json, vocab_size, eos_ids)
        reader.shutdown(wait=False)

    def guide(
        self, grammar: Grammar, generated_ids: Sequence[int], caller: Hashable = None
    ) -> "Guide":
        own = Grammar()
        own.CopyFrom(grammar)  # or it would keep alive the whole call that it came in
        return Guide(
            _in_background(self._compile(own, generated_ids, caller)), generated_ids, caller
        )

    async def _compile(
        self, grammar: Grammar, generated_ids: Sequence[int], caller: Hashable
    ) -> Masks:
        try:
            source = compile_source(grammar)
            is_costly = await self._trials.check(source, caller)
        except ValueError as error:
            raise invalid(str(error)) from None
        tokenizer = await asyncio.shield(asyncio.wrap_future(self._tokenizer))
        masks = Masks(tokenizer, source)
        masks.token_ids += generated_ids
        if not is_costly:
            await _QUICK.run(masks.work, caller, len(source))
        return await _catch_up(masks, caller)


class Guide:
    """Where one request stands in its grammar. It is found again from ids, as all else is.

    A cheap mask is computed in place. Any other is left to a thread, while the request sits out.
    """

    def __init__(
        self, compiled: Future[Masks], generated_ids: Sequence[int], caller: Hashable = None
    ) -> None:
        self.compiled = compiled  # the latest work that was left to a thread
        self._num_given = len(generated_ids)
        self._caller = caller
        self._on_ready: Callable[[], None] | None = None

    @property
    def is_quick(self) -> bool:
        """Whether the next mask is all but sure to be computed in place."""
        return bool((masks := self._masks()) and masks.is_cheap)

    def follow(self, on_ready: Callable[[], None]) -> None:
        """Promise to `look_ahead` after each step, and to run none until `compiled` is done."""
        self._on_ready = on_ready
        self.compiled.add_done_callback(lambda _: on_ready())

    def look_ahead(self, token_ids: Sequence[int], prompt_length: int) -> None:
        """Begin on the mask that follows these ids."""
        if (masks := self._masks()) and not self._try_in_place(masks, token_ids, prompt_length):
            self.compiled = _in_background(_catch_up(masks, self._caller))
            if self._on_ready:
                self.follow(self._on_ready)

    def allowed(self, token_ids: Sequence[int], prompt_length: int) -> NDArray[np.bool_]:
        """For each id, and a few past the last, whether it may follow. Raises RequestError."""
        # The engine has no use for a token whose mask is late: a draft's, or one it took back.
        is_late = self._on_ready and (self.compiled.cancelled() or not self.compiled.done())
        masks = None if is_late else self.compiled.result()
        if not (masks and self._try_in_place(masks, token_ids, prompt_length)):
            if self._on_ready or not masks:
                raise RequestError(ErrorCode.INTERNAL, "The grammar's mask is not ready.")
            while not masks.is_ready:
                masks.work()
        return np.unpackbits(np.frombuffer(masks.bits, np.uint8), bitorder="little").view(np.bool_)

    def _masks(self) -> Masks | None:
        """Unless a thread has them, or has failed."""
        # In this order, since another thread may cancel it until it is done.
        if not self.compiled.done() or self.compiled.cancelled() or self.compiled.exception():
            return None
        return self.compiled.result()

    def _try_in_place(self, masks: Masks, token_ids: Sequence[int], prompt_length: int) -> bool:
        masks.token_ids += token_ids[prompt_length + self._num_given :]
        self._num_given = len(token_ids) - prompt_length
        if not masks.is_ready and masks.is_cheap:
            masks.work()
        return masks.is_ready


async def _catch_up(masks: Masks, caller: Hashable) -> Masks:
    while not masks.is_ready:
        await _SLOW.run(partial(masks.work, frees_gil=True), caller, masks.last_cost_s)
    return masks


def _in_background(work: Coroutine[Any, Any, Masks]) -> Future[Masks]:
    return asyncio.run_coroutine_threadsafe(work, _loop())


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="grammars", daemon=True).start()
    return loop


def _read_tokenizer(text: str, vocab_size: int, eos_ids: Sequence[int]) -> LLTokenizer:
    """Added tokens cost llguidance the square of their number, with the GIL held. Those past the
    first few thousand, such as a speech model's codes, are left out, so no grammar allows them."""
    content = json.loads(text)
    added, end = content["added_tokens"], len(content["model"]["vocab"]) + MAX_ADDED_TOKENS
    content["added_tokens"] = kept = [each for each in added if each["id"] < end]
    known = [token_id for token_id in sorted(eos_ids) if token_id < end]
    return LLTokenizer(json.dumps(content) if kept != added else text, vocab_size, known or None)
