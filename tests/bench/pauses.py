"""The longest that a stream pauses when one of two shards is lost, in each way."""

import argparse
import signal
import sys

from tests.support.far_shard import near_and_far_shards
from tests.support.models import SMOLLM2
from tests.support.processes import Shard
from tests.support.traffic import Traffic


def sending(number):
    return lambda layout: layout.far.popen.send_signal(number)


# What is done, the flags of the shard that it is done to, and the target in seconds.
EVENTS = {
    "nothing": (lambda layout: None, (), None),
    "kill": (sending(signal.SIGKILL), (), 2),
    "sigterm": (sending(signal.SIGTERM), (), 2),
    "sigterm-no-drain": (sending(signal.SIGTERM), ("-g", 0), 2),  # as at the end of a drain
    "freeze": (sending(signal.SIGSTOP), (), 15),
    "cut": (lambda layout: layout.far_host.cut(), (), 15),
}


def longest_gap_s(model, length, disturb, flags):
    """Raises if a stream fails, or has other ids than it has when undisturbed."""
    with near_and_far_shards(model, *flags) as layout:
        with Traffic(layout.router, length) as traffic:
            traffic.wait_until(
                lambda: min(traffic.num_tokens) >= length // 4 and layout.far_has_requests()
            )
            traffic.longest_gap_s = 0
            disturb(layout)
            traffic.wait_for_running_streams()
        return traffic.longest_gap_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-id", default=SMOLLM2)
    parser.add_argument("--events", nargs="+", choices=EVENTS, default=list(EVENTS))
    parser.add_argument("--length", type=int, default=128, help="tokens in each stream")
    args = parser.parse_args()

    with Shard(args.model_id) as shard:  # fills the cache, as the far host cannot reach the Hub
        shard.ready()
    print("| Event | Longest pause | Target |\n|---|---|---|")
    misses = []
    for name in args.events:
        disturb, flags, target_s = EVENTS[name]
        gap_s = longest_gap_s(args.model_id, args.length, disturb, flags)
        print(
            f"| {name} | {gap_s:.2f} s | {f'under {target_s} s' if target_s else ''} |", flush=True
        )
        misses += [name] * bool(target_s and gap_s >= target_s)
    if misses:
        sys.exit(f"The pause is too long after: {', '.join(misses)}")


if __name__ == "__main__":
    main()
