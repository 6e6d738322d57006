"""A request on its way through the queue and one shard or more."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from shardline_router.errors import RouterError
from shardline_router.generation import Event, Finish, Request
from shardline_router.scheduling.prefixes import Prefix, chain_of, prefixes_of


@dataclass(eq=False, slots=True)
class Job:
    id: int  # rises with the order of arrival
    request: Request
    report: Callable[[Event | RouterError], None]
    received_at: float = field(default_factory=time.monotonic)
    queued_at: float = field(default_factory=time.monotonic)
    placed_at: float = 0  # on its present shard
    started_at: float | None = None  # when a step first took it; a guess until it has output
    first_token_at: float = 0
    last_token_at: float = 0
    finish: Finish | None = None
    error_type: type | None = None  # of what ended it, or of what its listener raised
    num_resumes: int = 0
    num_shards_lost: int = 0  # that had accepted it
    num_unanswered: int = 0  # shards that were lost between being sent it and answering
    unanswered_at: float = 0  # when the last of those was
    prefixes: list[Prefix] = field(init=False)
    generated_ids: list[int] = field(default_factory=list)
    _chain: list[int] | None = None
    _num_scored: int = 0  # prompt tokens that have been reported with their logprobs
    _num_to_skip: int = 0  # of those, how many the present shard has yet to repeat

    def __post_init__(self) -> None:
        self.begin_with(self.request)

    def begin_with(self, request: Request) -> None:
        self.request, self._chain = request, None
        self.prefixes = prefixes_of(request.prompt_ids, self._realm)

    @property
    def _realm(self) -> str:
        """Prefixes are shared only within one."""
        own = self.request.parameters
        return "".join([*self.request.versions, own.adapter, own.cache_salt])

    @property
    def place_in_line(self) -> tuple[int, int]:
        return self.request.parameters.priority, self.id

    @property
    def has_output(self) -> bool:
        return bool(self.generated_ids or self._num_scored)

    @property
    def num_tokens(self) -> int:
        return len(self.request.prompt_ids) + len(self.generated_ids)

    @property
    def chain(self) -> list[int]:
        """Worked out only once a shard is short of room."""
        if self._chain is None:
            self._chain = chain_of(self.request.prompt_ids, self._realm)
        return self._chain

    @property
    def num_bytes(self) -> int:
        """At least what it takes in a Prefill."""
        own = self.request.parameters
        texts = (*own.stop, own.adapter, own.cache_salt, own.grammar.text if own.grammar else "")
        listed = own.sampling.logit_bias or (), own.stop_token_ids, *own.banned
        num_ids = self.num_tokens + len(own.allowed_token_ids) + 4 * sum(map(len, listed))
        return 256 + 4 * (num_ids + sum(len(s) + 1 for s in texts))

    def resume(self) -> Request:
        """The request with which a shard goes on from wherever the last one stopped."""
        self._num_to_skip = self._num_scored
        if not self.generated_ids:
            return self.request
        parameters = replace(self.request.parameters, prompt_logprobs=False)
        return replace(self.request, generated_ids=self.generated_ids, parameters=parameters)

    def receive(self, event: Event) -> None:
        if event.token:
            self.generated_ids.append(event.token.id)
        else:
            new = event.prompt_tokens[self._num_to_skip :]
            self._num_to_skip -= len(event.prompt_tokens) - len(new)
            self._num_scored += len(new)
            event = Event(prompt_tokens=new)
        self.report(event)
