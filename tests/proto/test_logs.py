import json
import subprocess
import sys
from logging import DEBUG, ERROR, INFO, WARNING

import pytest

from shardline_proto.telemetry.logs import read_filter

NOISY = """
import logging, sys, warnings
from shardline_proto.telemetry.logs import start_logging
start_logging("rank-1", "info", True)
log = logging.getLogger("shardline_shard.x")
log.debug("unseen")
log.info('two\\n"lines"')
log.error("failed", exc_info=KeyError("k"))
warnings.warn("from Python")
logging.getLogger("library").propagate = False
logging.getLogger("library").addHandler(logging.StreamHandler())
logging.getLogger("library").warning("from a library")
raise SystemExit("last words")
"""


@pytest.mark.parametrize(
    ("text", "command", "router", "shard", "libraries"),
    [
        ("info", INFO, INFO, INFO, WARNING),
        ("DEBUG", DEBUG, DEBUG, DEBUG, WARNING),
        ("off", ERROR, ERROR, ERROR, ERROR),
        ("info,text_generation_router=debug", INFO, DEBUG, INFO, WARNING),
        ("text_generation_router_v3::queue=trace, warn,", WARNING, DEBUG, WARNING, WARNING),
        ("shardline_shard=error,hyper=off", INFO, INFO, ERROR, WARNING),
        ("text_generation_router=debug,text_generation=warn", WARNING, DEBUG, WARNING, WARNING),
    ],
)
def test_a_level_or_one_of_tgis_filters_sets_our_loggers(text, command, router, shard, libraries):
    levels = read_filter(text)
    names = ("shardline", "shardline_router", "shardline_shard", "")
    assert [levels[name] for name in names] == [command, router, shard, libraries]


def test_all_that_python_writes_to_stderr_is_json():
    log = subprocess.run([sys.executable, "-c", NOISY], capture_output=True, text=True).stderr
    ours, failure, *strays = map(json.loads, log.splitlines())
    assert ours.pop("timestamp").endswith("Z")
    assert ours == {
        "level": "INFO",
        "message": 'two\n"lines"',
        "target": "shardline_shard.x",
        "process": "rank-1",
    }
    assert failure["exception"] == "KeyError: 'k'"
    for stray, text in zip(strays, ("from Python", "from a library", "last words"), strict=True):
        assert text in stray["message"]
