"""Wait out a Hub that is busy or down, for as long as it asks and within a bound."""

import logging
import random
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")

DELAYS_S = (1, 2, 4, 8, 16, 32, 60)  # before each further try, unless the Hub asks for longer
MOST_WAIT_S = 600  # for one call. The Hub counts requests in windows of five minutes.


class Unavailable(Exception):
    """The Hub is still busy or down, and there is no more waiting for it."""


def patiently(
    call: Callable[[], T], what: str, can_do_without: Callable[[], bool] = lambda: False
) -> T:
    waited_s, delays_s = 0.0, list(DELAYS_S)
    while True:
        try:
            return call()
        except Exception as error:  # the client's errors vary by version
            if (response := _passing_failure(error)) is None:
                raise
        answer = f"The Hub answered {response.status_code} for {what}"
        if waited_s == 0 and can_do_without():
            raise Unavailable(answer)
        if not delays_s:
            raise Unavailable(f"{answer}, and still did after {waited_s:.0f} s")
        asked_s = _asked_wait_s(response.headers)
        if waited_s + asked_s > MOST_WAIT_S:
            raise Unavailable(f"{answer}, and asks for a wait of {asked_s:.0f} s")
        # A fleet that was turned away together should not come back together.
        delay_s = delays_s.pop(0)
        wait_s = max(asked_s, delay_s) + random.uniform(0, delay_s / 2)
        log.warning("%s. Trying again in %.0f s.", answer, wait_s)
        time.sleep(wait_s)
        waited_s += wait_s


def _passing_failure(error: BaseException | None) -> Any:
    """The HTTP response behind the error, if it is a 429 or a 5xx."""
    while error is not None:
        if (response := getattr(error, "response", None)) is not None:
            return response if response.status_code == 429 or response.status_code >= 500 else None
        error = error.__cause__
    return None


def _asked_wait_s(headers: Mapping[str, str]) -> float:
    """Retry-After holds seconds or a date. RateLimit holds the requests left, and the seconds."""
    if (after := headers.get("Retry-After", "").strip()).isdecimal():
        return float(after)
    with suppress(ValueError):
        return parsedate_to_datetime(after).timestamp() - time.time()
    spent = re.search(r";\s*r=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    return float(spent[1]) if spent else 0
