"""A command in a pseudo-terminal, as a person would run it."""

import contextlib
import os
import pty
import subprocess
import termios
import threading
from collections.abc import Mapping
from typing import Self

from harness.node import binary
from harness.process import inherited_environment
from harness.waiting import eventually


class Terminal:
    """`screen` is all that the command has written so far, escape sequences included."""

    def __init__(self, *arguments: object, env: Mapping[str, str] | None = None) -> None:
        self._outside, inside = pty.openpty()
        termios.tcsetwinsize(inside, (40, 160))
        inherited = {name: value for name, value in inherited_environment().items() if "COLOR" not in name}
        self._child = subprocess.Popen(
            [binary(), *map(str, arguments)],
            env={**inherited, "TERM": "xterm-256color", **(env or {})},
            stdin=inside,
            stdout=inside,
            stderr=inside,
        )
        os.close(inside)
        self._written = bytearray()
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    @property
    def screen(self) -> str:
        return self._written.decode(errors="replace")

    def wait_for(self, text: str) -> None:
        def is_shown() -> bool:
            assert text in self.screen, self.screen
            return True

        eventually(is_shown, repr(text))

    def type(self, text: str) -> None:
        os.write(self._outside, text.encode())

    def finish(self, expect: int = 0) -> str:
        code = self._child.wait(120)
        self._reader.join()
        assert code == expect, f"it exited with {code}:\n{self.screen}"
        return self.screen

    def _read(self) -> None:
        # Linux reports the end of a terminal as an error.
        with contextlib.suppress(OSError):
            while chunk := os.read(self._outside, 65536):
                self._written += chunk

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._child.kill()
        self._child.wait()
        self._reader.join()
        os.close(self._outside)
