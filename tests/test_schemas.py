"""Released schemas only grow, and the public functions say what they take."""

import inspect
import re
from pathlib import Path

import pytest
import torch

import jitkv
from jitkv.ops.registry import OPS

RELEASED = (Path(__file__).parent / "released_schemas.txt").read_text().splitlines()


@pytest.mark.parametrize("released", RELEASED, ids=lambda text: text.partition("(")[0])
def test_new_arguments_come_last_and_have_defaults(released):
    schema, old = OPS[released.partition("(")[0]].schema, torch._C.parse_schema(released)
    arguments, result = released.rsplit(") -> ", 1)
    assert re.fullmatch(rf"{re.escape(arguments)}(, .*)?\) -> {re.escape(result)}", str(schema))
    assert all(one.has_default_value() for one in schema.arguments[len(old.arguments) :])


@pytest.mark.parametrize("name", sorted(set(OPS) & set(jitkv.__all__)))
def test_a_function_has_its_ops_arguments_and_describes_the_tensors(name):
    function, arguments = getattr(jitkv, name), OPS[name].schema.arguments
    assert list(inspect.signature(function).parameters) == [one.name for one in arguments]
    text = function.__doc__ + getattr(jitkv, name.removesuffix("_into")).__doc__
    text += jitkv.decode.__doc__ if "those of `decode`" in text else ""
    assert not [one.name for one in arguments if "Tensor" in str(one.type) and one.name not in text]
