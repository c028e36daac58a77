"""Real processes on a private build cache, with the real compiler behind a script."""

import contextlib
import multiprocessing
import os
import shutil
import signal
import time
from pathlib import Path

import torch

import jitkv
from jitkv.build import entry, render, store

TIMEOUT_SECONDS = 240

# Forking from a server that has imported torch saves each process two seconds.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["setuptools", "jinja2", "pytest", "jitkv"])

_COMPILER = """#!/bin/sh
root={root}
case " $* " in *" -c "*)
  echo compile >>"$root/compiles"
  [ -e "$root/hook" ] && . "$root/hook"
esac
exec {real} "$@"
"""


def write_and_check(dtype=torch.bfloat16, device="cpu"):
    """Needs one kernel for each dtype."""
    key, value = torch.randn(2, 3, 2, 64, device=device).bfloat16()
    pool = torch.zeros(2, 8, 16, 2, 64, dtype=dtype, device=device)
    slots = torch.tensor([17, 3, 100], device=device)
    jitkv.write(key, value, pool[0], pool[1], slots)
    assert torch.equal(pool.flatten(1, 2)[:, slots], torch.stack([key, value]).to(dtype))


def _child(environment, output, function, args):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    with open(output, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    function(*args)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


class Process:
    def __init__(self, environment, output, function, args):
        self._output = output
        output.touch()
        self._process = _context.Process(target=_child, args=(environment, output, function, args))
        self._process.start()

    def output(self):
        return self._output.read_text()

    def is_alive(self):
        return self._process.is_alive()

    def finish(self, status=0):
        self._process.join(TIMEOUT_SECONDS)
        assert self._process.exitcode == status, self.output()
        return self.output()

    def kill(self, with_children=False):
        if with_children:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()


class Sandbox:
    """An empty cache. The dispatcher, which is slow to build, comes from a prebuilt folder."""

    def __init__(self, root):
        self.root, self.cache, self.prebuilt = root, root / "cache", root / "prebuilt"
        self._processes = []
        (self.prebuilt / entry.FORMAT).mkdir(0o755, parents=True)
        shutil.copy(store.ensure(render.dispatcher_source()), self.prebuilt / entry.FORMAT)
        compiler = root / "c++"
        real = shutil.which(os.environ.get("CXX", "c++"))
        compiler.write_text(_COMPILER.format(root=root, real=real))
        compiler.chmod(0o755)
        (root / "compiles").touch()
        self.environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith("JITKV_")},
            "JITKV_CACHE_DIR": str(self.cache),
            "JITKV_PREBUILT_DIRS": str(self.prebuilt),
            "CXX": str(compiler),
        }

    def start(self, function=write_and_check, *args, **variables):
        environment = self.environment | {name: str(value) for name, value in variables.items()}
        output = self.root / f"output-{len(self._processes)}"
        self._processes.append(Process(environment, output, function, args))
        return self._processes[-1]

    def run(self, function=write_and_check, *args, status=0, **variables):
        return self.start(function, *args, **variables).finish(status)

    def before_compiles(self, script):
        """Shell lines that run before each compile."""
        (self.root / "hook").write_text(script)

    def hold_compiles(self):
        """Returns the function that lets them go on."""
        gate = self.root / "gate"
        gate.touch()
        self.before_compiles(f"while [ -e {gate} ]; do sleep 0.05; done")
        return gate.unlink

    def compiles(self):
        return len((self.root / "compiles").read_text().split())

    def libraries(self):
        return sorted(Path(self.cache, entry.FORMAT).glob("*.so"))

    def close(self):
        (self.root / "gate").unlink(missing_ok=True)
        for process in self._processes:
            if process.is_alive():
                process.kill(with_children=True)
