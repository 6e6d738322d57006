"""The manual's tables against the declarations that they describe."""

import re
from dataclasses import MISSING, fields

import pytest

from shardline.settings import ALIASES, IDLE_FLAGS, IDLE_VARIABLES, ONLY_ON, SETTINGS, UNSUPPORTED
from shardline_router.config import RouterConfig
from shardline_router.scheduling.dispatcher import Dispatcher
from shardline_router.scheduling.port import SHARD_STATES
from shardline_router.telemetry.gauges import gauges
from shardline_shard.base.config import ShardConfig
from tests.support.tools import ROOT

OWN, PLATFORMS, IDLE, REFUSED = re.split(
    r"^## (?:Variables of TGI's|Settings that).*",
    (ROOT / "docs/settings.md").read_text(),
    flags=re.MULTILINE,
)
FLAGGED = {setting.flag: setting for setting in SETTINGS if setting.has_flag}


def rows(text):
    """The cells of each table row, by the first name in it."""
    lines = (
        re.findall(r"^\| `([\w-]+)`.*", text, re.MULTILINE),
        re.findall(r"\n\| `[\w-]+`.*", text),
    )
    return {name: line.split(" | ") for name, line in zip(*lines, strict=True)}


def as_written(default):
    if isinstance(default, bool):
        return "on" if default else "off"
    if isinstance(default, tuple):
        return ",".join(map(str, default))
    return default if isinstance(default, str) else str(default).removesuffix(".0")


def test_the_settings_page_names_every_flag_and_no_other():
    assert rows(OWN).keys() == FLAGGED.keys()
    for setting in SETTINGS:
        row = " ".join(rows(OWN)[setting.flag]) if setting.has_flag else OWN
        names = (*setting.other_flags, *setting.variables)
        assert all(f"`{name}`" in row for name in names), setting.name
        assert list(setting.variables) == sorted(
            setting.variables, key=lambda n: row.index(f"`{n}`")
        )


@pytest.mark.parametrize("config", [RouterConfig, ShardConfig])
def test_the_settings_page_gives_each_default(config):
    for field in fields(config):
        if field.default not in (None, ()) and field.name != "owns_shards":
            expected = "required" if field.default is MISSING else as_written(field.default)
            assert rows(OWN)["--" + field.name.replace("_", "-")][1].strip("`") == expected


def test_the_settings_page_lists_what_is_an_alias_idle_or_refused():
    targets = {name: re.search(r"`--([\w-]+)`", row[1])[1] for name, row in rows(PLATFORMS).items()}
    assert targets == {alias.variable: alias.name.replace("_", "-") for alias in ALIASES}
    refused, only_on = (
        {"--" + name.lower().replace("_", "-") for name in names}
        for names in (UNSUPPORTED, ONLY_ON)
    )
    idle = {name for row in rows(IDLE).values() for name in re.findall("`(.*?)`", row[0])}
    declared = {*IDLE_FLAGS, *IDLE_VARIABLES, *only_on, "--master-addr", "--master-port"}
    assert idle == declared - refused
    assert set(re.findall("`(--.*?)`", REFUSED)) == {*refused, "--quantize"}


def test_the_observability_page_names_every_metric_and_no_other():
    page, dispatcher = (ROOT / "docs/observability.md").read_text(), Dispatcher(0)
    text = "".join([*gauges(dispatcher, {}), *dispatcher.metrics.text()])
    listed = re.findall(r"^\| `((?:tgi|shardline)_\w+)` \| (\w+)", page, re.MULTILINE)
    assert sorted(listed) == sorted(re.findall(r"# TYPE (\w+) (\w+)", text))
    assert all(f"`{name}`" in page for name in (*SHARD_STATES, *dispatcher.metrics.failures))
