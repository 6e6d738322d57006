"""A batch as TGI's router sees one: each call takes one token from every request.

The engine still runs ahead, and shares its steps with other callers. Only collecting is in step.
"""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from shardline_proto import shard_pb2 as pb
from shardline_proto import tgi_pb2 as tgi
from shardline_shard.base.errors import RequestError
from shardline_shard.base.request import Candidate, Finish, Output
from shardline_shard.engine.reply import Reply
from shardline_shard.engine.sequence import Sequence
from shardline_shard.service.batches import Batch, Batches
from shardline_shard.service.tgi.messages import end_message, generation_message


@dataclass(slots=True)
class Stream:
    most_tokens: int  # of its prompt and output
    prompt_tokens: list[Candidate] = field(default_factory=list)
    waiting: deque[Output] = field(default_factory=deque)  # each has a token, or is an error
    texts: list[str] = field(default_factory=list)  # of the tokens that were taken


class Lockstep(Batch):
    def __init__(self, batches: Batches, owned: dict[str, Batch]) -> None:
        super().__init__(batches, owned)
        self.name: tuple[int, int] | None = None  # the protocol's version, and the caller's id
        self.streams: dict[int, Stream] = {}
        self._num_holds = 0

    @property
    def idle_s(self) -> float:
        return 0 if self._num_holds else super().idle_s

    @contextmanager
    def lease_held(self) -> Iterator[None]:
        """Stop the lease's clock while the caller waits for us, and so cannot name the batch."""
        began_at = time.monotonic()
        self._num_holds += 1
        try:
            yield
        finally:
            self._num_holds -= 1
            now = time.monotonic()
            self._last_used = min(now, self._last_used + now - began_at)

    def find_laggards(self, lease_s: float) -> list[Sequence]:
        if self._num_holds:
            self._paused_at = {}
        return super().find_laggards(lease_s)

    def num_unfinished(self, cursor: int | None = None) -> int:
        return len(self.streams)

    def add(self, message: pb.Request, reply: Reply) -> None:
        super().add(message, reply)
        request = reply.sequence.request
        self.streams[message.id] = Stream(len(request.prompt_ids) + request.max_new_tokens)

    def append(self, request_id: int, output: Output) -> None:
        stream = self.streams[request_id]
        stream.prompt_tokens += output.prompt_tokens
        if output.tokens or output.end is not None:
            stream.waiting.append(output)
            self._news.set()
        else:  # no call takes a stretch of prompt alone, and enough of them would pause the request
            self._engine.confirm(self.running[request_id])
        if output.end is not None:
            self._stop(request_id)

    def drop(self, request_ids: Iterable[int]) -> None:
        dropped = self.streams.keys() & request_ids
        super().drop(dropped)
        for request_id in dropped:
            del self.streams[request_id]

    def absorb(self, other: "Lockstep") -> None:
        """Take over the requests of `other`, whose ids must differ from ours, and close it."""
        for request_id, sequence in other.running.items():
            self._batches.routes[sequence] = (self, request_id)
        self.members |= other.members
        self.running |= other.running
        self.streams |= other.streams
        other.members, other.running, other.streams = {}, {}, {}
        other.close()

    async def wait_for_all(self) -> None:
        while not all(stream.waiting for stream in self.streams.values()):
            self._news.clear()
            await self._news.wait()

    def take_turns(self) -> list[tgi.Generation]:
        """After `wait_for_all`. If a request has failed, drop it, take nothing and raise."""
        for request_id, stream in self.streams.items():
            if isinstance(error := stream.waiting[0].end, RequestError):
                self.drop([request_id])
                raise about(request_id, error)
        turns = [self._take(request_id, stream) for request_id, stream in self.streams.items()]
        self.drop(turn.request_id for turn in turns if turn.HasField("generated_text"))
        return turns

    def _take(self, request_id: int, stream: Stream) -> tgi.Generation:
        output = stream.waiting.popleft()
        if sequence := self.running.get(request_id):
            self._engine.confirm(sequence)
        [token] = output.tokens
        stream.texts.append(token.text)
        prompt_tokens, stream.prompt_tokens = stream.prompt_tokens, []
        end = output.end
        ending = end_message(end, "".join(stream.texts)) if isinstance(end, Finish) else None
        return generation_message(request_id, prompt_tokens, token, ending)


def about(request_id: int, error: RequestError) -> RequestError:
    """The protocol has no error for one request, so the call's error must say which it was."""
    return RequestError(error.code, f"Request {request_id}: {error}")
