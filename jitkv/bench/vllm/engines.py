"""The driver's side of the workers. One that fails is reported, and the others go on."""

import multiprocessing
import time
from pathlib import Path
from typing import Any

from . import worker
from .arms import Arm

_REPLY_SECONDS = 60
_SHOWN_CHARACTERS = 1200


class Engine:
    def __init__(self, arm: Arm, folder: Path) -> None:
        self.arm, self.has_failed = arm, False
        self._log = folder / f"{arm.name.replace(':', '-')}.log"
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=worker.serve, args=(theirs, self._log))
        self._process.start()
        theirs.close()

    def send(self, method: str, *arguments: object) -> None:
        if not self.has_failed:
            try:
                self._connection.send((method, arguments))
            except OSError:
                self._fail("its process ended")

    def receive(self, deadline: float) -> Any:
        """None if the engine has failed."""
        if self.has_failed:
            return None
        try:
            if not self._connection.poll(max(0.0, deadline - time.monotonic())):
                return self._fail("it took too long")
            result, error = self._connection.recv()
        except (EOFError, OSError):
            return self._fail("its process ended")
        return self._fail("it raised") if error else result

    def ask(self, method: str, *arguments: object) -> Any:
        self.send(method, *arguments)
        return self.receive(time.monotonic() + _REPLY_SECONDS)

    def stop(self) -> None:
        self._process.kill()
        self._process.join()

    def _fail(self, reason: str) -> Any:
        self.has_failed = True
        self.stop()
        end = self._log.read_text(errors="replace") if self._log.exists() else ""
        print(f"{self.arm.name} failed: {reason}. {self._log} ends:\n{end[-_SHOWN_CHARACTERS:]}")
