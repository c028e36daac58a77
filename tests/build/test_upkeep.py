"""`jitkv cache`, and whom a cache folder is trusted from."""

import ctypes
import os
from unittest import mock

import pytest
import torch

from jitkv import cli
from jitkv.build import entry, settings, upkeep
from tests.build.processes import wait_until, write_and_check

DAY = 24 * 3600


@pytest.fixture
def command(warm_sandbox, monkeypatch, capsys):
    def run(*arguments, status=0):
        with monkeypatch.context() as patch:
            for name in ("JITKV_CACHE_DIR", "JITKV_PREBUILT_DIRS"):
                patch.setenv(name, warm_sandbox.environment[name])
            assert cli.main(["cache", *arguments]) == status
        return "".join(capsys.readouterr())

    return run


def age(paths, seconds):
    for path in paths:
        then = path.stat().st_mtime - seconds
        os.utime(path, (then, then))


def test_list_shows_entries_and_damage(warm_sandbox, command):
    [library] = warm_sandbox.libraries()
    assert f"{library.stem}\n" in command("list")
    assert "dispatcher-cpu" in command("list")
    library.write_bytes(b"")
    assert f"{library.stem}  damaged" in command("list")


def test_source_prints_what_was_compiled(warm_sandbox, command):
    [library] = warm_sandbox.libraries()
    assert command("source", "write") == library.with_suffix(".cpp").read_text()
    assert "matches 0 entries" in command("source", "../x", status=1)


def test_clear_deletes_only_what_jitkv_wrote(warm_sandbox, command):
    [library] = warm_sandbox.libraries()
    others = [warm_sandbox.cache / "notes", library.with_name("a.so"), library.with_suffix(".bak")]
    for path in others:
        path.touch()
    assert "Deleted 1 entry" in command("clear")
    assert {path for path in warm_sandbox.cache.rglob("*") if path.is_file()} == set(others)
    assert list(warm_sandbox.prebuilt.glob("*/dispatcher*.so"))


@pytest.mark.parametrize("action", ["clear", "prune --days 0"])
def test_a_cache_that_is_also_a_prebuilt_folder_is_kept(warm_sandbox, command, action):
    link = warm_sandbox.root / "link"
    link.symlink_to(warm_sandbox.cache)
    warm_sandbox.environment["JITKV_PREBUILT_DIRS"] = str(link)
    assert "JITKV_PREBUILT_DIRS" in command(*action.split(), status=1)
    assert warm_sandbox.libraries()


def test_prune_keeps_what_is_whole_and_in_use(warm_sandbox, command):
    [library] = warm_sandbox.libraries()
    damaged = library.with_name(f"write-cpu-{'0' * 32}.so")
    killed = library.with_suffix(".abcd1234.build")
    damaged.touch(), killed.mkdir(), (killed / "write.o").touch()
    age(library.parent.iterdir(), 10 * DAY)
    command("prune")
    assert library.exists() and not damaged.exists() and not killed.exists()
    command("list")  # looking is not using
    command("prune", "--days", "9")
    assert not library.exists()
    assert "--days must be" in command("prune", "--days", "-1", status=1)


def test_clearing_spares_a_running_build(warm_sandbox, command):
    release = warm_sandbox.hold_compiles()
    builder = warm_sandbox.start(write_and_check, torch.float32)
    wait_until(warm_sandbox.compiles)
    assert "may still be running" in command("clear")
    release()
    builder.finish()
    assert len(warm_sandbox.libraries()) == 1


def write_through_two_clears():
    open_library, clears = ctypes.CDLL, []

    def open_after_a_clear(path, *args, **kwargs):
        if "/write-cpu" in path and not clears:
            clears.append(upkeep.clear(settings.cache_dir()))
        return open_library(path, *args, **kwargs)

    with mock.patch.object(ctypes, "CDLL", open_after_a_clear):
        write_and_check()
    assert clears[0] and upkeep.clear(settings.cache_dir())
    write_and_check()


def test_a_process_survives_clears_before_and_after_it_opens_a_library(warm_sandbox):
    warm_sandbox.run(write_through_two_clears)
    assert warm_sandbox.compiles() == 1


@pytest.mark.parametrize("part", ["root", "folder", "library"])
def test_a_cache_that_others_can_write_draws_a_warning(warm_sandbox, part):
    [library] = warm_sandbox.libraries()
    path = {"root": warm_sandbox.cache, "folder": library.parent, "library": library}[part]
    path.chmod(0o777)
    assert warm_sandbox.run().count(f"everyone can write to {path}.") == 1


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
def test_another_users_cache_is_trusted_only_as_a_prebuilt_folder(warm_sandbox):
    os.chown(warm_sandbox.cache / entry.FORMAT, 12345, -1)
    assert "belongs to user 12345" in warm_sandbox.run()
    assert not warm_sandbox.run(JITKV_PREBUILT_DIRS=f"{warm_sandbox.prebuilt}:{warm_sandbox.cache}")


def test_a_prebuilt_folder_that_others_can_add_to_draws_a_warning(warm_sandbox):
    (warm_sandbox.prebuilt / entry.FORMAT).chmod(0o1777)
    assert "everyone can write to" in warm_sandbox.run()


def write_with_an_open_umask():
    os.umask(0)
    write_and_check()


def test_a_new_cache_is_closed_to_others_whatever_the_umask(sandbox):
    assert "other users" not in sandbox.run(write_with_an_open_umask)
