import pytest

from shardline.layout import divide_cores


@pytest.mark.parametrize(
    ("replicas", "expected"),
    [
        (1, [set(range(8))]),
        (2, [{0, 2, 4, 6}, {1, 3, 5, 7}]),
        (3, [{0, 4}, {2, 6}, {1, 3, 5, 7}]),
        (8, [{cpu} for cpu in (0, 4, 2, 6, 1, 5, 3, 7)]),
    ],
)
def test_a_cores_threads_and_a_sockets_cores_stay_together(tmp_path, replicas, expected):
    for cpu in range(8):  # two sockets in turn, and then each core's second thread
        (folder := tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (folder / "physical_package_id").write_text(f"{cpu % 2}\n")
        (folder / "core_id").write_text(f"{cpu % 4 // 2}\n")
    assert divide_cores(range(8), replicas, tmp_path) == expected


def test_without_a_topology_each_cpu_is_a_core(tmp_path):
    assert divide_cores({3, 4, 8, 9}, 2, tmp_path) == [{3, 4}, {8, 9}]
