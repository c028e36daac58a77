import re
import runpy
from pathlib import Path


def test_continuous_batching_offloads_and_changes_no_token(capsys):
    runpy.run_path(
        Path(__file__).parents[2] / "examples/continuous_batching.py", run_name="__main__"
    )
    assert re.match(r"6 requests, [1-9]\d* offloads: the same tokens", capsys.readouterr().out)
