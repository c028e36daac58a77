"""Keeps a build safe from a fork in another thread, as a pool of workers makes.

A forked child keeps every open pipe and every held lock, but not the threads that would let go of
them. A build has two such moments: an import holds its module's lock, and a tool that is starting
has the writing end of its pipes open here. A fork waits for those, and never for a compiler.
"""

import contextlib
import os
import subprocess
import threading
from collections.abc import Sequence
from typing import Any

_LONGEST_WAIT_SECONDS = 30  # the forking thread may hold a lock that the import needs

postponed = threading.RLock()  # no fork happens inside `with forks.postponed`


def _before() -> None:
    postponed.acquire(timeout=_LONGEST_WAIT_SECONDS)


def _in_parent() -> None:
    with contextlib.suppress(RuntimeError):  # the wait timed out
        postponed.release()


def _in_child() -> None:
    global postponed
    postponed = threading.RLock()


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)


def run(
    command: Sequence[Any], check: bool = False, **options: Any
) -> subprocess.CompletedProcess[Any]:
    """As `subprocess.run`, whose wait for the end of the output would last as long as the child."""
    with postponed:
        process = subprocess.Popen(command, **options)
    with process:
        try:
            output = process.communicate()
        except BaseException:
            process.kill()
            raise
    done = subprocess.CompletedProcess(command, process.returncode, *output)
    if check:
        done.check_returncode()
    return done


def check_output(command: Sequence[Any], **options: Any) -> Any:
    return run(command, check=True, stdout=subprocess.PIPE, **options).stdout
