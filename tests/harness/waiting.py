"""Waiting for conditions, so that no test depends on how fast the machine is."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def eventually(probe: Callable[[], T | None], what: str = "", timeout: float = 60, pause: float = 0.1) -> T:
    """Returns the probe's first truthy result. A failed assertion inside the probe means "not yet"."""
    deadline = time.monotonic() + timeout
    while True:
        last: object
        try:
            if result := probe():
                return result
            last = result
        except AssertionError as failure:
            last = failure
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout:g} s for {what or 'a condition'}; last saw: {last}")
        time.sleep(pause)


def consistently(probe: Callable[[], object], what: str = "the condition", seconds: float = 2) -> None:
    """Fails as soon as the probe is falsy: the way to show that something does not happen."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert probe(), f"{what} stopped holding"
        time.sleep(0.1)
