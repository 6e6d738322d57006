import re

from shardline.settings import SETTINGS, UNSUPPORTED
from tests.support.tools import ROOT


def test_the_settings_page_names_every_flag_and_no_other():
    page = (ROOT / "docs/settings.md").read_text()
    listed = set(re.findall(r"^\| `(--[a-z-]+)`", page, re.MULTILINE))
    assert listed == {setting.flag for setting in SETTINGS if setting.has_flag}
    for variable in (*UNSUPPORTED, *(name for setting in SETTINGS for name in setting.variables)):
        assert f"`{variable}`" in page
