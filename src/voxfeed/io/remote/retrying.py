"""When a request is tried again, and what is said when it is not. Both clients follow this one policy."""

import email.utils
import itertools
import math
import os
import random
import time
from asyncio import sleep
from collections.abc import Awaitable, Callable
from typing import TypeVar

from voxfeed.errors import MissingFileError, ReadError, UsageError
from voxfeed.io.paths import is_web, without_secrets

T = TypeVar("T")

TRIES = 8
FIRST_PAUSE = 0.05
_MOST_TIMEOUTS = 2
_DEFAULT_TIMEOUT = 20.0
_jitter = random.SystemRandom()  # the global generator is the user's


class DeniedError(ReadError):
    """The server refused. Where listing is not allowed, S3 also answers so for an object that is not there."""


class Failure(Exception):
    """One failed try. `status` is the HTTP status, if there was an answer, and `retry_after` is its header."""

    def __init__(
        self, cause: str = "", *, status: int = 0, lasting: bool = False, timed_out: bool = False, retry_after: str = ""
    ) -> None:
        self.pause = _seconds_in(retry_after)
        self.cause = without_secrets(f"HTTP {status} {cause}".strip() if status else cause)
        self.status, self.timed_out = status, timed_out
        self.lasting = lasting or (0 < status < 500 and status not in (408, 429))


def _seconds_in(retry_after: str) -> float:
    """The header holds seconds or a date. Anything else asks for no pause."""
    if retry_after.strip().replace(".", "", 1).isdecimal():
        return float(retry_after)
    try:
        date = email.utils.parsedate_tz(retry_after)
        return max(0, email.utils.mktime_tz(date) - time.time()) if date else 0
    except (ValueError, OverflowError):
        return 0


def timeout() -> float:
    """The seconds for which a server may be silent, or ask to be left alone."""
    text = os.environ.get("VOXFEED_TIMEOUT") or _DEFAULT_TIMEOUT
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise UsageError(f"VOXFEED_TIMEOUT={text!r} must be a positive number of seconds.")


async def retried(name: str, attempt: Callable[[], Awaitable[T]]) -> T:
    timeouts = 0
    for tries in itertools.count(1):
        try:
            return await attempt()
        except Failure as failure:
            timeouts += failure.timed_out
            if failure.lasting or tries == TRIES or timeouts == _MOST_TIMEOUTS:
                error = _explained(name, failure, tries)
                break
            asked = min(failure.pause, timeout())
        await sleep(asked + FIRST_PAUSE * 2 ** (tries - 1) * _jitter.uniform(0.75, 1.25))
    raise error  # outside the handler, since a client's own exception holds the whole URL


def _explained(name: str, failure: Failure, tries: int) -> ReadError:
    if failure.status in (404, 410):
        return MissingFileError(f"{name}: no such object ({failure.cause}). Check the URL.")
    if failure.status in (401, 403):
        remedy = "the password, or that a signed URL has not expired" if is_web(name) else "the AWS credentials"
        return DeniedError(f"{name}: access is denied ({failure.cause}). Check the URL and {remedy}.")
    if failure.timed_out:
        return ReadError(
            f"{name}: timed out after {tries} tries: the server was silent for {timeout():g} s. "
            "Check the network, or allow more seconds in VOXFEED_TIMEOUT."
        )
    if failure.pause > timeout():
        return ReadError(
            f"{name}: the server is still busy after {tries} tries ({failure.cause}), and asks for a pause of "
            f"{failure.pause:.0f} s. Try again later, or allow such pauses in VOXFEED_TIMEOUT, which is {timeout():g}."
        )
    after = f" after {tries} tries" if tries > 1 else ""
    return ReadError(f"{name}: cannot be read{after} ({failure.cause}). Check the URL, the server and the network.")
