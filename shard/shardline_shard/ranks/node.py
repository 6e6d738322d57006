"""A host other than node 0: start its ranks, and pass messages between them and rank 0."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.ranks.messages import (
    PULSE_S,
    End,
    Leaving,
    Link,
    Meet,
    Pulse,
    Ready,
    broadcast,
)
from shardline_shard.ranks.processes import RankProcess, end_all
from shardline_shard.ranks.rendezvous import SILENCE_S, reach_leader

log = logging.getLogger(__name__)

EXIT_GRACE_S = 2  # beyond the drain, for rank 0 to say that it is over


async def run_node(config: ShardConfig, on_ready: Callable[[], None], stop: asyncio.Event) -> None:
    """Returns once the shard has drained. Raises what ended it, if anything else did."""
    node = _Node(config, on_ready)
    ended, stopping = asyncio.wrap_future(node.ended), asyncio.create_task(stop.wait())
    endings: list[asyncio.Future[Any]] = [ended, stopping]
    try:
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        if not ended.done() and node.leader:
            log.info("Draining: the whole shard stops with this node")
            threading.Thread(target=node.leader.send, args=(Leaving(),), daemon=True).start()
            await asyncio.wait([ended], timeout=config.graceful_termination_timeout + EXIT_GRACE_S)
        cause = ended.result() if ended.done() else None
    finally:
        node.end(None)  # so that our own ending of the ranks is not reported as their failure
        end_all(node.processes)
    if cause:
        raise Refusal(cause)
    log.info("The shard has stopped")


class _Node:
    def __init__(self, config: ShardConfig, on_ready: Callable[[], None]) -> None:
        self.ended: Future[str | None] = Future()
        self.leader: Link | None = None
        self.processes = [RankProcess(config, rank) for rank in config.ranks_of(config.node_rank)]
        self._config = config
        self._on_ready = on_ready
        threading.Thread(target=self._pass_down, daemon=True).start()
        for process in self.processes:
            threading.Thread(target=self._pass_up, args=(process,), daemon=True).start()

    def end(self, cause: str | None) -> None:
        with suppress(InvalidStateError):  # the first cause counts
            self.ended.set_result(cause)

    def _pass_down(self) -> None:
        try:
            self.leader = leader = reach_leader(self._config)
        except Refusal as refusal:
            return self.end(str(refusal))
        ends = leader.socket.getpeername()[0], leader.socket.getsockname()[0]
        links = [process.link for process in self.processes]
        patience_s = max(SILENCE_S, self._config.start_silence_s)
        # In turns, so that a pause of this host accuses nobody.
        while any(leader.has_news(PULSE_S) for _ in range(int(patience_s / PULSE_S))):
            match message := leader.receive():
                case None:
                    return self.end("The connection to rank 0 has closed or been cut.")
                case Pulse():
                    pass
                case End(cause):
                    return self.end(cause)
                case Ready():
                    log.info("Ready: node %d runs its share of the model", self._config.node_rank)
                    self._on_ready()
                    patience_s = SILENCE_S
                case Meet():
                    broadcast(Meet(ends[0], message.port, own_address=ends[1]), links)
                case _:
                    broadcast(message, links)
        return self.end(f"Rank 0 gave no sign of life for {patience_s:g} s: frozen, or cut off.")

    def _pass_up(self, process: RankProcess) -> None:
        for message in process.link:
            if isinstance(message, End):
                break
            if self.leader:
                self.leader.send(message)
        else:
            message = End(process.cause())
        if self.leader and not self.ended.done():
            self.leader.send(message)
        self.end(message.cause)
