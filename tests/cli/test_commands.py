"""demo, doctor and selftest, and how errors leave the command line."""

from unittest import mock

import pytest
import torch

from jitkv import cli, reference, selftest
from jitkv.ops.registry import OPS
from tests import simulator


def test_help_lists_every_command(capsys):
    assert cli.main([]) == 2
    listed = capsys.readouterr().out.split()
    assert {"bench", "cache", "demo", "doctor", "selftest", "source", "warm"} <= set(listed)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["demo", "--tokens", "0"], "--tokens must be"),
        (["demo", "--device", "toaster"], "toaster"),
        (["demo", "--device", "cuda:99"], "cuda:99"),
        (["chart", "a.json", "a.png", "--cases", "("], "--cases must be a regular expression"),
        (["generate", "/no/such/model", "hello"], "/no/such/model is not a folder"),
        (["generate", "/", "hello", "--device", "cuda:99"], "cuda:99"),
        (["doctor", "--target", "sm_70"], "the target must be"),
        (["selftest", "--device", "cpu", "--expect", "gfx942"], "found cpu"),
    ],
    ids=str,
)
def test_bad_input_gives_one_line(capsys, arguments, words):
    assert cli.main(arguments) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith(f"jitkv {arguments[0]}: error: ") and words in line


def test_the_demo_checks_its_result(capsys):
    assert cli.main(["demo", "--tokens", "40"]) == 0
    assert "GB/s" in capsys.readouterr().out
    with mock.patch.object(reference, "write"):
        assert cli.main(["demo", "--tokens", "40"]) == 1
    assert "FAILED" in capsys.readouterr().out


def test_doctor_names_each_problem(capsys, monkeypatch, tmp_path):
    assert cli.main(["doctor"]) == 0
    (tmp_path / "file").touch()
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("MAX_JOBS", "many")
    monkeypatch.setenv("JITKV_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert cli.main(["doctor"]) == 1
    problems = [line for line in capsys.readouterr().out.splitlines() if "PROBLEM" in line]
    for line, words in zip(problems, ("install g++", "JITKV_CACHE_DIR", "MAX_JOBS"), strict=True):
        assert words in line


@pytest.mark.parametrize("name", ["JITKV_CACHE_DIR", "JITKV_PREBUILT_DIRS", "CXX"])
def test_doctor_goes_on_after_a_path_in_nobodys_home(capsys, monkeypatch, name):
    monkeypatch.setenv(name, "~nobody-here/x")
    assert cli.main(["doctor"]) == 1
    assert f"PROBLEM   {name} holds '~nobody-here/x'" in capsys.readouterr().out


def test_any_spelling_of_debug_keeps_the_traceback(monkeypatch):
    monkeypatch.setenv("JITKV_DEBUG", "true")
    with pytest.raises(ValueError, match="--tokens must be"):
        cli.main(["demo", "--tokens", "0"])


def test_selftest_covers_every_op():
    assert {check.op for check in selftest.all_checks()} == OPS.keys()


@pytest.mark.slow
def test_selftest_passes(real_backend, capsys):
    assert cli.main(["selftest", "--device", real_backend.name]) == 0, capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.skipif(simulator.missing() is not None, reason=str(simulator.missing()))
@pytest.mark.parametrize("arch", simulator.AMD_ARCHS)
def test_selftest_passes_in_the_form_that_amd_chips_get(arch):
    with simulator.simulating(arch, specialised=True):
        for check in selftest.all_checks():
            assert selftest.failure_of(check, torch.device("cpu")) is None, check.op


def test_selftest_reports_a_wrong_value(capsys):
    with (
        mock.patch.object(selftest, "all_checks", return_value=selftest.all_checks()[:1]),
        mock.patch.object(reference, "write"),
    ):
        assert cli.main(["selftest"]) == 1
    assert "argument 2: " in capsys.readouterr().out
