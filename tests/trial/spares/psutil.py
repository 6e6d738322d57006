"""What the loader asks of psutil, for a trial where it is not installed."""

import re
from pathlib import Path
from types import SimpleNamespace


def virtual_memory():
    kilobytes = re.search(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text())[1]
    return SimpleNamespace(available=1024 * int(kilobytes))
