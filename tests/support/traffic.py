"""Keep greedy and seeded streams running, and hold each to the ids of an undisturbed run."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.processes import wait_until

TIMEOUT_S = 120


def wait_for_shards(router, count):
    """Until the router has taken a shard into use this many times, returns included."""
    wait_until(lambda: router.log.count("Ready: serving") >= count, TIMEOUT_S)


class Traffic:
    """A context manager. Each client repeats its stream, and leaving raises any client's fault."""

    def __init__(self, server, length, num_clients=8):
        self.longest_gap_s = 0  # the wait for a first token counts too
        self.num_streams = [0] * num_clients  # that each client has completed
        self.num_tokens = [0] * num_clients  # of its present stream
        self._server, self._length = server, length
        self._gaps = threading.Lock()
        self._stop = threading.Event()
        self._pool = ThreadPoolExecutor(num_clients)

    def __enter__(self):
        clients = range(len(self.num_streams))
        self._expected = list(self._pool.map(self._stream, clients))
        assert {len(ids) for ids in self._expected} == {self._length}
        self.longest_gap_s = 0
        self._clients = [self._pool.submit(self._repeat, client) for client in clients]
        return self

    def __exit__(self, kind, error, traceback):
        self._stop.set()
        self._pool.shutdown(wait=not error)
        if not error:
            for client in self._clients:
                client.result()

    def wait_until(self, condition):
        """A client's fault ends the wait at once."""

        def holds():
            for client in self._clients:
                if client.done():
                    client.result()
            return condition()

        wait_until(holds, TIMEOUT_S)

    def wait_for_running_streams(self):
        before = list(self.num_streams)
        self.wait_until(lambda: all(map(int.__gt__, self.num_streams, before)))

    def _repeat(self, client):
        while not self._stop.is_set():
            assert self._stream(client) == self._expected[client], f"client {client} got other ids"
            self.num_streams[client] += 1

    def _stream(self, client):
        parameters = {"max_new_tokens": self._length, "ignore_eos": True}
        parameters |= {"do_sample": client % 4 > 1, "seed": client}
        body = {"inputs": f"{client} hello", "parameters": parameters}
        ids, heard_at = [], time.monotonic()
        with self._server.post("/generate_stream", body, stream=True) as reply:
            assert reply.status_code == 200, reply.text
            for line in reply.iter_lines():
                if line.startswith(b"data: "):
                    event = json.loads(line[6:])
                    assert "token" in event, event
                    ids.append(event["token"]["id"])
                    self.num_tokens[client] = len(ids)
                    gap_s = (now := time.monotonic()) - heard_at
                    heard_at = now
                    with self._gaps:
                        self.longest_gap_s = max(self.longest_gap_s, gap_s)
        self.num_tokens[client] = 0
        return ids
