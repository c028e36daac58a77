"""The bench's machinery, on a suite of its own. Nothing here asserts a speed."""

import dataclasses
import json

import pytest
import torch

from jitkv.bench import SELF_TIMED, Case, runner, suites
from jitkv.bench.results import Results
from jitkv.cli import main

CPU = torch.device("cpu")


def run(command, *arguments):
    return main([command, *map(str, arguments)])


def takes(microseconds):
    return lambda _: lambda: microseconds


def broken(_):
    raise RuntimeError("no such kernel")


@pytest.fixture
def use_cases(monkeypatch):
    def use(*cases):
        monkeypatch.setattr(suites, "names", lambda: ["toy"])
        monkeypatch.setattr(suites, "load", lambda name, device: list(cases))

    return use


def toy(size="small", group="job", **contenders):
    return Case(group, size, tuple, contenders, nbytes=8000, ceiling="copy", methods=(SELF_TIMED,))


def test_table_and_json_compare_with_the_fastest_peer_and_the_ceiling(use_cases, tmp_path, capsys):
    use_cases(toy(jitkv=takes(4.0), slow=takes(40.0), fast=takes(6.0), copy=takes(3.0), bad=broken))
    assert run("bench", "--device", "cpu", "--json", tmp_path / "r.json") == 0
    *_, line, error = capsys.readouterr().out.splitlines()
    assert line.split()[-8:] == ["4.00", "40.00", "6.00", "3.00", "failed", "2.0", "1.50x", "75%"]
    assert error == "  ! bad: RuntimeError: no such kernel"
    (row,) = Results.load(tmp_path / "r.json").rows
    assert row.microseconds == {"jitkv": 4.0, "slow": 40.0, "fast": 6.0, "copy": 3.0}


def test_tokens_per_second(use_cases, capsys):
    use_cases(dataclasses.replace(toy(jitkv=takes(2e5), peer=takes(8e5)), tokens=10))
    assert run("bench", "--device", "cpu") == 0
    assert capsys.readouterr().out.splitlines()[-1].split() == ["tokens/s", "50.0", "12.5"]


def test_results_are_compared_with_the_exact_one(use_cases, capsys):
    def gives(*values):
        return lambda _: lambda: torch.tensor(values)

    contenders = {"jitkv": gives(3, 4), "peer": gives(3, 5), "copy": gives(0)}
    use_cases(
        Case(
            "job",
            "small",
            tuple,
            contenders,
            ceiling="copy",
            exact=lambda _: torch.tensor([3.0, 4.0]),
        )
    )
    assert run("bench", "--device", "cpu") == 0
    assert capsys.readouterr().out.splitlines()[-1].split() == ["error", "0.00%", "20.00%"]


def test_the_smallest_write_and_copy_cases_run(tmp_path):
    cases = "bf16 NHD, 8 heads, 1 token$|, 1 x 32 KiB"
    options = "--device", "cpu", "--cases", cases, "--json", tmp_path / "r.json"
    assert run("bench", "write", "copies", *options) == 0
    write, copy = Results.load(tmp_path / "r.json").rows
    assert write.microseconds.keys() == {"jitkv", "index_put_", "dense copy"}
    assert copy.microseconds.keys() == {"jitkv", "jitkv pages", "one memcpy"}


@pytest.mark.parametrize("options", [(), ("--build-only",)])
def test_our_own_failure_fails_the_command(use_cases, options):
    use_cases(toy(jitkv=broken, peer=takes(1.0)))
    assert run("bench", "--device", "cpu", *options) == 1


def test_an_interrupted_run_keeps_its_rows(use_cases, tmp_path):
    def interrupted(_):
        raise KeyboardInterrupt

    use_cases(toy("first", jitkv=takes(1.0)), toy("second", jitkv=interrupted))
    assert run("bench", "--device", "cpu", "--json", tmp_path / "r.json") == 130
    assert [row.size for row in Results.load(tmp_path / "r.json").rows] == ["first"]


def test_shards_build_every_case_once(use_cases):
    calls = []

    def case(name):
        return Case(name, "small", tuple, {"jitkv": lambda _: lambda: calls.append(name)}, layers=4)

    use_cases(*map(case, "abc"))
    for shard in ("0/2", "1/2"):
        assert run("bench", "--device", "cpu", "--build-only", "--shard", shard) == 0
    assert calls == ["a", "c", "b"]


def test_selection_and_plugins(use_cases, tmp_path, capsys):
    plugin = tmp_path / "mine.py"
    plugin.write_text("def contenders(suite, case): return {'mine': None}")
    use_cases(toy(jitkv=None, other=None, vllm=None), toy("large", jitkv=None))
    filters = "--cases", "small", "--contenders", "jitkv|mine|vllm"
    assert run("bench", "--device", "cpu", "--list", "--plugin", plugin, *filters) == 0
    assert capsys.readouterr().out == "toy: job, small [jitkv, mine]\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["wirte"], "expected a suite among toy, got 'wirte'"),
        (["--cases", "huge"], "no case matches"),
        (["--json", "/no/such/folder/r.json"], "No such file"),
    ],
)
def test_bad_arguments_are_named(use_cases, capsys, arguments, message):
    use_cases(toy(jitkv=takes(1.0)))
    assert run("bench", *arguments) == 1
    assert message in capsys.readouterr().err


def test_chart(use_cases, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    results, image = tmp_path / "r.json", tmp_path / "r.svg"
    use_cases(toy(jitkv=takes(2.0), rival=takes(3.0)), toy(group="other", jitkv=takes(1.0)))
    run("bench", "--device", "cpu", "--json", results)
    assert run("chart", results, image, "--cases", "toy: job") == 0
    assert "rival" in image.read_text()
    assert "toy: other" not in image.read_text()
    results.write_text(json.dumps({"version": 99}))
    assert run("chart", results, image) == 1
    assert "version 1, got 99" in capsys.readouterr().err


@pytest.mark.parametrize("suite", suites.names())
def test_case_names_are_unique(suite):
    names = [case.name for case in runner.select(suite, CPU)]
    assert len(set(names)) == len(names)
