"""docs/troubleshooting.md against the messages that the code has."""

import ast
import re

from shardline.settings import SETTINGS
from tests.support.tools import ROOT

PAGE = (ROOT / "docs/troubleshooting.md").read_text()
PACKAGES = ("deploy/shardline", "router/shardline_router", "shard/shardline_shard")


def strings(path):
    """With … for each value that is filled in."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.JoinedStr):
            yield "".join(p.value if isinstance(p, ast.Constant) else "…" for p in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield re.sub(r"%[\d.]*[sdf]", "…", node.value)


def test_every_message_on_the_page_is_one_that_the_code_prints():
    files = (file for package in PACKAGES for file in (ROOT / package).rglob("*.py"))
    printed = "\n".join(text for file in files for text in strings(file))
    quoted = re.findall(r"^\| (?:\d+ \| )?`(?!shardline )(.*?)` \|", PAGE, re.MULTILINE)
    assert len(quoted) > 30
    assert [message for message in quoted if message not in printed] == []


def test_every_flag_on_the_page_exists():
    others = {"--instance", "--shm-size"}  # `check`'s, and Docker's
    assert set(re.findall(r"--[a-z][\w-]+", PAGE)) - others <= {s.flag for s in SETTINGS}
