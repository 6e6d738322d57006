"""Gauges are read from the scheduler at each scrape, so they cannot drift from it."""

from collections.abc import Iterator, Mapping

from shardline_router.scheduling.dispatcher import Dispatcher
from shardline_router.scheduling.port import SHARD_STATES, Sighting
from shardline_router.telemetry.instruments import Number, family, labelled


def gauges(dispatcher: Dispatcher, shards: Mapping[str, Sighting]) -> Iterator[str]:
    """`shards` is by address."""
    rooms = [lane.shard.room for lane in dispatcher.lanes]
    used, total = sum(r.kv_tokens_used for r in rooms), sum(r.kv_tokens_total for r in rooms)
    running = [job.request for lane in dispatcher.lanes for job in lane.jobs.values()]
    most_tokens = sum(len(request.prompt_ids) + request.max_new_tokens for request in running)
    for name, meaning, value in (
        ("tgi_queue_size", "Requests waiting, here or on a shard", dispatcher.num_queued),
        ("tgi_batch_current_size", "Requests that a shard has begun", dispatcher.num_running),
        ("tgi_batch_current_max_tokens", "Tokens that those may come to", most_tokens),
        ("shardline_kv_used_tokens", "KV memory that running requests hold", used),
        ("shardline_kv_capacity_tokens", "KV memory of the connected shards", total),
    ):
        yield from family(name, "gauge", meaning, Number(value).samples())

    states = (
        ("", {"shard": address, "state": state}, int(state == shard.state))
        for address, shard in shards.items()
        for state in SHARD_STATES
    )
    yield from family("shardline_shard_state", "gauge", "1 for the state that it is in", states)
    in_use = {address: shard.room for address, shard in shards.items() if shard.room}
    for name, meaning, field in (
        ("shardline_shard_requests", "Requests on it, of all its callers", "num_requests"),
        ("shardline_shard_kv_used_tokens", "KV memory that those hold", "kv_tokens_used"),
        ("shardline_shard_kv_capacity_tokens", "Its KV memory", "kv_tokens_total"),
    ):
        readings = {address: Number(getattr(room, field)) for address, room in in_use.items()}
        yield from family(name, "gauge", meaning, labelled("shard", readings))
