import pytest

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.base.host import free_memory_bytes, usable_cores
from shardline_shard.base.limits import check_lengths
from tests.support.engines import limits_with


def limits(affordable_blocks, **settings):
    check_lengths(ShardConfig("m", **settings), 1024)
    return limits_with(affordable_blocks, 1024, **settings)


@pytest.mark.parametrize(
    ("affordable", "settings", "expected"),
    [
        (1000, {}, (1023, 1024, 16000)),
        (10, {}, (127, 128, 160)),
        (1000, {"max_batch_total_tokens": 2050}, (1023, 1024, 2048)),
        (1000, {"max_batch_total_tokens": 100}, (99, 100, 112)),
        (100, {"max_batch_total_tokens": 10**6}, (1023, 1024, 1600)),
        (
            1000,
            {"max_total_tokens": 64, "max_input_tokens": 32, "max_batch_size": 2},
            (32, 64, 128),
        ),
    ],
)
def test_limits_follow_settings_context_and_memory(affordable, settings, expected):
    got = limits(affordable, **settings)
    assert (got.max_input_tokens, got.max_total_tokens, got.max_batch_total_tokens) == expected


@pytest.mark.parametrize(
    ("affordable", "settings", "message"),
    [
        (1000, {"max_total_tokens": 2000}, "context is 1024"),
        (1000, {"max_input_tokens": 1024}, "Set it to 1023 or less"),
        (10, {"max_total_tokens": 500}, "set --max-total-tokens to 160"),
        (0, {}, "more memory"),
    ],
)
def test_impossible_limits_are_refused_with_the_way_out(affordable, settings, message):
    with pytest.raises(Refusal, match=message):
        limits(affordable, **settings)


def write_tree(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    return root


CGROUP_V2 = {
    "proc/self/cgroup": "0::/pod/container\n",
    "sys/fs/cgroup/pod/container/memory.max": "max\n",
    "sys/fs/cgroup/pod/container/cpu.max": "max 100000\n",
    "sys/fs/cgroup/pod/memory.max": "1000000\n",
    "sys/fs/cgroup/pod/memory.current": "700000\n",
    "sys/fs/cgroup/pod/memory.stat": "anon 500000\nactive_file 50000\ninactive_file 150000\n",
    "sys/fs/cgroup/pod/cpu.max": "350000 100000\n",
}
# Docker names the host's path, but mounts the container's own group at the root.
CGROUP_V1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "700000\n",
    "sys/fs/cgroup/memory/memory.stat": "total_active_file 50000\ntotal_inactive_file 150000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "350000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
}


@pytest.mark.parametrize("files", [CGROUP_V2, CGROUP_V1])
def test_a_containers_limits_beat_the_hosts(tmp_path, files):
    write_tree(tmp_path, files)
    assert free_memory_bytes(tmp_path) == 500_000
    assert usable_cores(64, tmp_path) == 3


def test_without_control_groups_the_host_decides(tmp_path):
    assert free_memory_bytes(tmp_path) > 10**8
    assert usable_cores(64, tmp_path) == 64
