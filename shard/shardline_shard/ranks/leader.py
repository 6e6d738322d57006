"""Rank 0's hold on the other ranks: start them, hand them steps, and name the one that fails."""

import queue
import threading
import time
from collections.abc import Callable

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.base.versions import Load, Loaded
from shardline_shard.ranks.messages import PULSE_S, End, Leaving, Link, Pulse, Ready, broadcast
from shardline_shard.ranks.processes import RankProcess, end_all
from shardline_shard.ranks.rendezvous import SILENCE_S, accept_nodes

LAST_WORD_S = 1


class Leader:
    """The callbacks may come from any thread."""

    def __init__(
        self,
        config: ShardConfig,
        on_failure: Callable[[Refusal], object],
        on_leaving: Callable[[], object],
    ) -> None:
        self.pulse = Pulse(0)
        self._config = config
        self._on_failure = on_failure
        self._on_leaving = on_leaving
        self.links: list[Link] = []  # to this host's ranks, and to each other node
        self._answers = queue.SimpleQueue[Loaded]()
        self._nodes: dict[int, Link] = {}
        self._progress = dict.fromkeys(range(1, config.num_ranks), 0)
        self._silence_s = dict.fromkeys(config.ranks_of(0)[1:], 0.0)
        self._patience_s = max(SILENCE_S, config.start_silence_s)
        self._processes = [RankProcess(config, rank) for rank in config.ranks_of(0)[1:]]
        for process in self._processes:
            self._listen(process.link, process.cause)
        threading.Thread(target=self._watch_pulses, daemon=True).start()

    def wait_for_nodes(self) -> str:
        """Returns the address at which the other ranks can reach this one."""
        if self._config.num_nodes == 1:
            return "127.0.0.1"
        for node, link in accept_nodes(self._config):
            self._nodes[node] = link
            lost = f"The connection to node {node} ({self._ranks_text(node)}) has closed."
            self._listen(link, lost.__str__)
            threading.Thread(target=link.keep_sending, args=(self.pulse,), daemon=True).start()
        return str(link.socket.getsockname()[0]).removeprefix("::ffff:")

    def declare_ready(self) -> None:
        self._silence_s = dict.fromkeys(self._progress, 0.0)
        self._patience_s = SILENCE_S
        broadcast(Ready(), self.links)

    def answers_to(self, order: Load) -> list[Loaded]:
        waiting, answers = set(self._progress), []
        while waiting:
            try:
                answer = self._answers.get(timeout=self._config.start_timeout)
            except queue.Empty:
                raise Refusal(f"{_named(sorted(waiting))} did not finish loading it.") from None
            if answer.key == order.key:
                waiting.remove(answer.rank)
                answers.append(answer)
        return answers

    def laggards(self) -> str:
        """A sentence on whom the group is waiting for."""
        if absent := [n for n in range(1, self._config.num_nodes) if n not in self._nodes]:
            return f"Node {absent[0]} ({self._ranks_text(absent[0])}) has not joined."
        progress = {0: self.pulse.progress} | self._progress
        last = [rank for rank, count in progress.items() if count == min(progress.values())]
        if len(last) == len(progress):
            return "All ranks have come equally far."
        return f"{_named(last)} kept the others waiting."

    def close(self, cause: str | None) -> None:
        for link in self._nodes.values():
            # A step may be stuck on its way down this link.
            teller = threading.Thread(target=link.send, args=(End(cause),), daemon=True)
            teller.start()
            teller.join(LAST_WORD_S)
        end_all(self._processes)

    def _listen(self, link: Link, why_closed: Callable[[], str]) -> None:
        def listen() -> object:
            for message in link:
                match message:
                    case Pulse(rank, progress):
                        self._progress[rank], self._silence_s[rank] = progress, 0
                    case Loaded():
                        self._answers.put(message)
                    case Leaving():
                        self._on_leaving()
                    case End(cause):
                        return self._on_failure(Refusal(cause))
            return self._on_failure(Refusal(why_closed()))

        self.links.append(link)
        threading.Thread(target=listen, daemon=True).start()

    def _watch_pulses(self) -> None:
        # Time is counted in turns, so that a pause of the whole host accuses nobody.
        silent: list[int] = []
        while not silent:
            time.sleep(PULSE_S)
            patience_s, silence_s = self._patience_s, self._silence_s
            for rank in [*silence_s]:
                silence_s[rank] += PULSE_S
                silent += [rank] * (silence_s[rank] > patience_s)
        cause = f"{_named(silent)} gave no sign of life for {patience_s:g} s: frozen, or cut off."
        self._on_failure(Refusal(cause))

    def _ranks_text(self, node: int) -> str:
        first, *others = self._config.ranks_of(node)
        return f"ranks {first} to {others[-1]}" if others else f"rank {first}"


def _named(ranks: list[int]) -> str:
    return f"Rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
