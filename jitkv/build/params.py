"""Splits a kernel's parameters into what is compiled in and what arrives at run time."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass

from .program import Float, Int, Program, Sym, SymFloat, float_bits
from .spec import Member


@dataclass(frozen=True)
class Pointer:
    address: Int


# An int, a bool or an enum is compiled in. A Sym, a float or a Pointer arrives at run time.
Params = Mapping[str, "Int | Float | enum.Enum | Pointer | Params"]


def split_params(params: Params, program: Program) -> tuple[tuple[Member, ...], list[Sym]]:
    words: list[Sym] = []

    def at_run_time(name: str, type_name: str, value: Int) -> Member:
        words.append(program.sym(value))
        return Member(name, type_name, word=len(words) - 1)

    def member(name: str, value: object) -> Member:
        match value:
            case enum.Enum():
                kind = type(value).__name__
                camel = "".join(part.capitalize() for part in value.name.split("_"))
                return Member(name, kind, f"{kind}::k{camel}")
            case bool():
                return Member(name, "bool", str(value).lower())
            case int():
                return Member(name, "int64_t", str(value))
            case Sym():
                return at_run_time(name, "int64_t", value)
            case Pointer():
                return at_run_time(name, "char*", value.address)
            case float():
                return at_run_time(name, "float", float_bits(value))
            case SymFloat():
                return at_run_time(name, "float", value.bits)
            case Mapping():
                return Member(name, members=tuple(member(*item) for item in value.items()))
        raise TypeError(f"kernel parameter {name} cannot be a {type(value).__name__}")

    return member("params", params).members, words
