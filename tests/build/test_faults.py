"""The build cache under races, kills, damage and broken tools."""

import errno
import fcntl
import os
import re
import resource
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

import jitkv
from jitkv.build import entry, store
from tests.build.processes import wait_until, write_and_check
from tests.conftest import needs_gpu


def test_a_build_logs_two_lines_and_a_hit_none(sandbox):
    lines = r"jitkv: compiling (write-cpu-\w+)\njitkv: compiled \1 in [\d.]+ s\n"
    assert re.fullmatch(lines, sandbox.run())
    assert sandbox.run() == ""
    assert sandbox.compiles() == 1


def test_a_killed_builder_whose_compiler_runs_on_blocks_nobody(sandbox):
    release = sandbox.hold_compiles()
    builder = sandbox.start()
    wait_until(sandbox.compiles)
    builder.kill()
    sandbox.before_compiles("")
    assert "waiting" not in sandbox.run()
    release()
    assert sandbox.run() == ""


def test_eight_processes_compile_once(sandbox):
    for process in [sandbox.start() for _ in range(8)]:
        process.finish()
    assert sandbox.compiles() == 1


def write_from_four_threads():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_and_check, [torch.bfloat16] * 4))


def test_four_threads_compile_once(sandbox):
    sandbox.run(write_from_four_threads)
    assert sandbox.compiles() == 1


DAMAGE = {
    "emptied": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "one bit": lambda data: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_library_is_rebuilt(warm_sandbox, damage):
    [library] = warm_sandbox.libraries()
    library.write_bytes(DAMAGE[damage](library.read_bytes()))
    warm_sandbox.run()
    assert warm_sandbox.compiles() == 1
    assert entry.is_whole(library)


def test_without_the_jit_a_miss_says_what_is_wrong_with_each_folder(warm_sandbox):
    [library] = warm_sandbox.libraries()
    library.write_bytes(b"")
    typo, unreadable = warm_sandbox.root / "typo", warm_sandbox.root / "compiles"
    folders = f"{warm_sandbox.prebuilt}:{typo}:{unreadable}"
    output = warm_sandbox.run(status=1, JITKV_DISABLE_JIT=1, JITKV_PREBUILT_DIRS=folders)
    assert f"{warm_sandbox.prebuilt}, {typo} (no cache there), " in output
    assert f"{unreadable} (Not a directory), {warm_sandbox.cache} (damaged there)" in output


def test_a_library_under_another_key_is_not_whole(warm_sandbox):
    [library] = warm_sandbox.libraries()
    assert entry.is_whole(library)
    assert not entry.is_whole(library.rename(library.with_name(f"write-cpu-{'0' * 32}.so")))


def write_onto_a_full_disk():
    publish = entry.publish

    def publish_without_room(path, library):
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(library) // 2, resource.RLIM_INFINITY))
        publish(path, library)

    with (
        mock.patch.object(entry, "publish", publish_without_room),
        pytest.raises(jitkv.BuildError, match=r"could not store .* free space"),
    ):
        write_and_check()


def test_a_full_disk_gives_a_clear_error_and_leaves_no_part(sandbox):
    sandbox.run(write_onto_a_full_disk)
    assert {path.suffix for path in sandbox.cache.glob("*/*")} <= {".cpp", ".lock"}


def fail_then_retry(words):
    with pytest.raises(jitkv.BuildError, match=words) as caught:
        write_and_check()
    paths = dict(re.findall(r"^(source|log): (.+)$", str(caught.value), re.MULTILINE))
    assert "jitkv_run" in Path(paths["source"]).read_text()
    assert re.search(words, Path(paths["log"]).read_text())
    write_and_check()


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (r"printf 'caf\351: out of cheese\n' >&2; exit 3", "(?s)with status 3.*out of cheese"),
        ("kill -9 $$", r"killed by signal 9 \(status 137\)"),
        ("exit 137", r"killed by signal 9 \(status 137\)"),
        ("exit 143", r"killed by signal 15 \(status 143\)"),  # ninja takes it for an interrupt
    ],
    ids=["fails", "is killed", "wraps one that is killed", "wraps one that is terminated"],
)
def test_a_failed_compile_is_reported_and_a_retry_rebuilds(sandbox, script, words):
    sandbox.before_compiles(f'rm "$root/hook"; {script}')
    sandbox.run(fail_then_retry, words)
    assert sandbox.compiles() == 2


def test_a_compiler_that_is_killed_when_asked_for_its_version(sandbox):
    Path(sandbox.environment["CXX"]).write_text("#!/bin/sh\nexit 137\n")
    assert "c++ was killed by signal 9 (status 137)" in sandbox.run(status=1)


def write_impatiently(quiet_seconds, longest_seconds):
    store._QUIET_WAIT_SECONDS, store._LONGEST_WAIT_SECONDS = quiet_seconds, longest_seconds
    write_and_check()


def test_a_waiter_says_what_it_waits_for(sandbox):
    release = sandbox.hold_compiles()
    owner = sandbox.start()
    wait_until(sandbox.compiles)
    waiter = sandbox.start(write_impatiently, 0.1, 300)
    wait_until(lambda: "waiting for another process to build write-cpu" in waiter.output())
    release()
    owner.finish(), waiter.finish()
    assert sandbox.compiles() == 1


def test_a_waiter_outlasts_an_owner_that_hangs(sandbox):
    sandbox.hold_compiles()
    owner = sandbox.start()
    wait_until(sandbox.compiles)
    sandbox.before_compiles("")
    assert "without the lock" in sandbox.run(write_impatiently, 0.1, 0.1)
    assert owner.is_alive()


def write_without_locks(code):
    real_flock = fcntl.flock

    def flock(file, operation):
        descriptor = file if isinstance(file, int) else file.fileno()
        if os.readlink(f"/proc/self/fd/{descriptor}").startswith(os.environ["JITKV_CACHE_DIR"]):
            raise OSError(code, os.strerror(code))
        real_flock(file, operation)

    with mock.patch.object(fcntl, "flock", flock):
        write_and_check()


def test_locks_that_fail_as_on_network_file_systems(sandbox):
    codes = (errno.ENOLCK, errno.ESTALE, errno.ENOSYS)
    for process in [sandbox.start(write_without_locks, code) for code in codes]:
        output = process.finish()
        assert "without the lock" in output or "compiling" not in output
    assert [entry.is_whole(library) for library in sandbox.libraries()] == [True]


def write_while_the_entry_is_late():
    is_whole, visible_at = entry.is_whole, time.monotonic() + 2

    def is_whole_late(path):
        return ("dispatcher" in path.name or time.monotonic() > visible_at) and is_whole(path)

    with mock.patch.object(entry, "is_whole", is_whole_late):
        write_and_check()


def test_an_entry_that_shows_up_late(warm_sandbox):
    warm_sandbox.run(write_while_the_entry_is_late)


def test_a_moved_read_only_cache_and_package_need_no_tools(warm_sandbox, tmp_path):
    image = tmp_path / "an image"
    shutil.copytree(warm_sandbox.cache, image / "cache", copy_function=shutil.copyfile)
    shutil.copytree(Path(jitkv.__file__).parent, image / "jitkv", copy_function=shutil.copyfile)
    program = f"""
import sys, torch, jitkv
assert jitkv.__file__.startswith({str(image)!r})
rows, pool = torch.ones(1, 2, 64).bfloat16(), torch.zeros(2, 8, 16, 2, 64).bfloat16()
jitkv.write(rows, rows, pool[0], pool[1], torch.tensor([5]))
assert pool.sum() == 256
assert not {{"torch.utils.cpp_extension", "filelock", "jinja2"}} & sys.modules.keys()
"""
    variables = {"PATH": "/nowhere", "HOME": "/nowhere", "JITKV_CACHE_DIR": str(image / "cache")}
    environment = warm_sandbox.environment | variables | {"PYTHONPATH": ""}
    subprocess.run(["chmod", "-R", "a-w", image], check=True)
    before = {path: path.stat().st_mtime_ns for path in image.rglob("*")}
    subprocess.run([sys.executable, "-B", "-c", program], cwd=image, env=environment, check=True)
    assert {path: path.stat().st_mtime_ns for path in image.rglob("*")} == before
    subprocess.run(["chmod", "-R", "u+w", image], check=True)


def write_without_a_home():
    with mock.patch("platformdirs.user_cache_path", side_effect=RuntimeError("no home")):
        write_and_check()
        with pytest.raises(jitkv.BuildError, match="set JITKV_CACHE_DIR"):
            write_and_check(torch.float32)


def test_a_user_without_a_home_can_use_prebuilt_libraries(warm_sandbox):
    folders = f"{warm_sandbox.prebuilt}:{warm_sandbox.cache}"
    warm_sandbox.run(write_without_a_home, JITKV_CACHE_DIR="", JITKV_PREBUILT_DIRS=folders)


def write_without_the_ninja_package():
    sys.modules["ninja"] = None
    write_and_check()


def test_a_miss_names_every_missing_tool(sandbox):
    output = sandbox.run(write_without_the_ninja_package, status=1, PATH="/nowhere", CXX="c++")
    assert re.search(r"BuildError: .*install g\+\+.*pip install ninja", output)


def test_a_miss_names_a_cache_that_cannot_be_written(sandbox):
    output = sandbox.run(status=1, JITKV_CACHE_DIR=sandbox.root / "compiles" / "below a file")
    assert "Set JITKV_CACHE_DIR to a writable folder" in output


def test_a_cache_path_may_hold_any_character(sandbox):
    sandbox.run(JITKV_CACHE_DIR=sandbox.root / "a b:$(touch x)'\"é")
    assert sandbox.compiles() == 1


def test_import_touches_neither_gpu_nor_disk(sandbox):
    program = """
import os, torch, jitkv
assert not torch.cuda.is_initialized() and not os.path.exists(os.environ["JITKV_CACHE_DIR"])
if not os.fork():
    from tests.build.processes import write_and_check
    write_and_check(device="cuda" if torch.cuda.is_available() else "cpu")
else:
    assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", program], env=sandbox.environment, check=True)


def write_first_inside_a_capture():
    key, slots = torch.ones(1, 2, 64, device="cuda"), torch.tensor([3], device="cuda")
    pool, graph = torch.zeros(2, 8, 16, 2, 64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        jitkv.write(key, key, pool[0], pool[1], slots)
    key.fill_(2), slots.fill_(17)
    graph.replay()
    assert pool[:, 1, 1].eq(2).all() and pool.count_nonzero() == 256


@needs_gpu
def test_the_first_call_may_come_inside_a_capture(gpu, sandbox):
    assert "compiled write-" in sandbox.run(write_first_inside_a_capture)
    assert "compil" not in sandbox.run(write_first_inside_a_capture)


def test_the_first_call_may_come_after_the_main_thread_has_ended(sandbox):
    program = """
import threading
from tests.build.processes import write_and_check
def serve():
    threading.main_thread().join()
    write_and_check()
    print("served")
threading.Thread(target=serve).start()
"""
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, env=sandbox.environment, capture_output=True, text=True)
    assert done.stdout == "served\n", done.stderr


def test_no_builder_searches_for_modules_while_setuptools_reorders_the_finders(sandbox):
    """Such a search can skip the one finder that has its module."""
    program = """
import sys, threading, time
from jitkv.build import render, store, target
sources = [render.Source(name, target.CPU, "", uses_torch=True) for name in ("one", "two")]
second, searches = threading.Thread(target=store.ensure, args=sources[1:]), []

class Watcher:
    def find_spec(name, *_):
        is_loading = getattr(sys.modules.get("setuptools"), "__version__", None) is None
        if threading.current_thread() is second and is_loading:
            searches.append(name)

def start_second(event, args):
    if event == "import" and "setuptools" in sys.modules and not second.ident:
        second.start()
        time.sleep(1)

assert "setuptools" not in sys.modules
sys.meta_path.insert(0, Watcher)
sys.addaudithook(start_second)
store.ensure(sources[0])
second.join()
print(searches)
"""
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, env=sandbox.environment, capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr
    assert sandbox.compiles() == 2
