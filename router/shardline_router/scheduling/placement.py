"""Choose a shard for a request, by load and by shared prefix."""

from collections.abc import Sequence

from shardline_router.scheduling.job import Job
from shardline_router.scheduling.lane import Lane

TOKENS_PER_REQUEST = 64  # sparing this much of a prompt is worth one more request of load
# No prefix draws a request to a shard that is further than this ahead of the least busy. So a
# popular one spills over, and is then cached there too.
SLACK_REQUESTS = 2
SLACK_FRACTION = 0.25


def choose(lanes: Sequence[Lane], job: Job) -> Lane | None:
    """None if no shard has room."""
    able = (lane for lane in lanes if lane.holds(job.request.versions))
    loads = {lane: lane.load for lane in able if lane.has_room_for(job)}
    if not loads:
        return None
    most = min(loads.values()) * (1 + SLACK_FRACTION) + SLACK_REQUESTS
    # A prompt that is to be scored is computed even if it is cached.
    prefixes = () if job.request.parameters.prompt_logprobs else job.prefixes
    return min(
        (lane for lane, load in loads.items() if load <= most),
        key=lambda lane: loads[lane] - lane.prefixes.num_shared(prefixes) / TOKENS_PER_REQUEST,
    )
