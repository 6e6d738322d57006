from pathlib import Path

import pytest

from shardline.arguments import UsageError, parse


def listen(*flags, **variables):
    return parse(["shard", "--model-id", "m", *flags], variables)[1].get("listen")


@pytest.mark.parametrize(
    ("flags", "variables", "expected"),
    [
        (["--shard-uds-path", "/run/tgi"], {}, "unix:///run/tgi-0"),
        (["--shard-uds-path", "/run/tgi"], {"SHARDLINE_LISTEN": "a:1"}, "unix:///run/tgi-0"),
        ([], {"SHARD_UDS_PATH": "/run/tgi\r"}, "unix:///run/tgi-0"),
        (["--listen", "a:1"], {"SHARD_UDS_PATH": "/run/tgi"}, "a:1"),
        ([], {"SHARD_UDS_PATH": "/run/tgi", "SHARDLINE_LISTEN": "a:1"}, "a:1"),
        ([], {}, None),
    ],
)
def test_a_shard_listens_where_tgis_first_shard_would(flags, variables, expected):
    assert listen(*flags, **variables) == expected


def test_a_relative_path_is_made_absolute(monkeypatch):
    monkeypatch.chdir("/usr")
    assert listen("--shard-uds-path", "tgi") == f"unix://{Path.cwd()}/tgi-0"


@pytest.mark.parametrize("rest", [[], ["/" + "x" * 200], ["/run/tgi", "--listen", "a:1"]])
def test_a_missing_long_or_second_address_is_refused_by_the_flags_name(rest):
    with pytest.raises(UsageError, match="--shard-uds-path"):
        listen("--shard-uds-path", *rest)
