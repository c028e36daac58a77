"""One thread makes a first call while another forks."""

import os
import subprocess
import sys
import threading
import time

import pytest

from jitkv.build import forks
from tests.build.processes import wait_until, write_and_check


def fork_as_a_tool_starts(argument):
    """The builder lingers while the tool's pipes are open. The child idles until it is done."""
    starting = threading.Event()

    def linger(event, args):
        if event == "subprocess.Popen" and argument in args[1] and not starting.is_set():
            starting.set()
            time.sleep(0.3)

    sys.addaudithook(linger)
    builder = threading.Thread(target=write_and_check, daemon=True)
    builder.start()
    assert starting.wait(60)
    reader, writer = os.pipe()
    if not os.fork():
        os.close(writer)
        os.read(reader, 1)
        os._exit(0)
    builder.join(60)
    assert not builder.is_alive()


@pytest.mark.parametrize("argument", ["ninja", "-v"])
def test_a_build_ends_while_a_child_idles(sandbox, argument):
    sandbox.run(fork_as_a_tool_starts, argument)
    assert len(sandbox.libraries()) == 1


@pytest.mark.parametrize("child", ["write_and_check()", "pass"], ids=["builds", "exits"])
def test_a_fork_does_not_wait_for_the_compiler(sandbox, child):
    release = sandbox.hold_compiles()
    program = f"""
import os, sys
from concurrent.futures import ThreadPoolExecutor
from tests.build.processes import write_and_check
build = ThreadPoolExecutor().submit(write_and_check)
input()
if not os.fork():
    print("forked", flush=True)
    {child}
    sys.exit()
assert os.wait()[1] == 0
print("the child is gone", flush=True)
build.result()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], env=sandbox.environment, **pipes) as run:
        try:
            wait_until(sandbox.compiles)
            print(file=run.stdin, flush=True)
            assert run.stdout.readline() == "forked\n"
            if child == "pass":
                assert run.stdout.readline() == "the child is gone\n"
        finally:
            release()
        run.wait()
    assert run.returncode == 0
    assert sandbox.compiles() == 1


def test_a_build_imports_nothing_that_a_fork_could_cut_short(sandbox):
    """The child would wait for ever on the lock of a module that was half imported."""
    program = """
import sys
import torch
from jitkv.build import forks, render, store, target
def note(event, args):
    if event == "import" and not forks.postponed._is_owned():
        print(args[0])
sys.addaudithook(note)
store.build_all([render.Source("empty", target.CPU, "", uses_torch=True)])
"""
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, env=sandbox.environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


def fork_while_forks_stay_postponed():
    forks._LONGEST_WAIT_SECONDS = 0.1
    holder = threading.Thread(target=forks.postponed.acquire)
    holder.start()
    holder.join()
    if not os.fork():
        os._exit(not forks.postponed.acquire(blocking=False))
    assert os.wait()[1] == 0


def test_a_fork_is_not_postponed_for_ever(sandbox):
    assert sandbox.run(fork_while_forks_stay_postponed) == ""
