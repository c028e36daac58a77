"""What the compile matrix requires of AMD's machine code, since none of it can be timed."""

import math
import re

import networkx as nx

from jitkv.formats import Format

# Decode's scheduler may park some of its state in the lanes of a vector register, outside the loop.
MOST_SCALAR_SPILLS = 32
_LOAD_BYTES = {"ubyte": 1, "sbyte": 1, "ushort": 2, "dword": 4, "dwordx2": 8, "dwordx4": 16}


def constant(source, path):
    """A compiled-in parameter, such as "config.rows"."""
    member = source
    for name in path.split("."):
        (member,) = (one for one in member.members if one.name == name)
    return member.constant


def _number(source, path):
    return int(constant(source, path))


def control_flow(kernel):
    """A graph of the instructions' indices."""
    graph, index_at = nx.DiGraph(), {address: i for i, address in enumerate(kernel.addresses)}
    for index, line in enumerate(kernel.instructions[:-1]):
        if branch := re.match(r"s_c?branch\S* (\d+)$", line):
            words = (int(branch[1]) + 0x8000) % 0x10000 - 0x8000
            graph.add_edge(index, index_at[kernel.addresses[index + 1] + 4 * words])
        if not line.startswith(("s_branch", "s_endpgm")):
            graph.add_edge(index, index + 1)
    return graph


def main_loop(kernel):
    """The instructions of the innermost loop that has every MFMA, and its exits among them."""
    graph, lines = control_flow(kernel), kernel.instructions
    products = {index for index, line in enumerate(lines) if line.startswith("v_mfma")}
    loop, inner = None, graph
    while found := [one for one in nx.strongly_connected_components(inner) if products <= one]:
        loop = found[0]
        inner = graph.subgraph(i for i in loop if loop.issuperset(graph.predecessors(i))).copy()
    assert products and loop, f"{kernel.name} has no loop of matrix instructions"
    exits = [lines[i] for i in loop if not loop.issuperset(graph.successors(i))]
    return [lines[i] for i in sorted(loop)], exits


def _matches(pattern, lines):
    return re.findall(pattern, "\n".join(lines), re.MULTILINE)


def _loads(lines):
    """The bytes of each."""
    return [_LOAD_BYTES[kind] for kind in _matches(r"^(?:global|flat)_load_(\w+)", lines)]


def check_loads_in_flight(source, loop):
    waits = [int(count) for count in _matches(r"vmcnt\((\d+)\)", loop)]
    assert min(waits) > 0, "the main loop waits for all of its loads"
    if source.name == "decode":
        tile = len(_loads(loop)) // _number(source, "config.stages")
        # Two of those may be for the page table. A wait can name 63 loads at most.
        assert min(waits) >= min(tile - 2, 31), "the main loop waits for the newest tile"
        assert max(waits) >= min(2 * tile, 62), "the main loop has under two tiles in flight"


def check_latent_rows_are_loaded_once_for_64_heads(source, loop):
    def part_bytes(part):
        name = constant(source, f"{part}.cache.format").removeprefix("Format::k").upper()
        return _number(source, f"{part}.head_dim") * Format[name].value.itemsize

    heads, tiles = _number(source, "query_heads"), _number(source, "config.stages")
    block_bytes = sum(_loads(loop)) * 64 * _number(source, "config.dim_warps") / (16 * tiles)
    blocks = math.ceil(heads / _number(source, "config.tile_heads"))
    times = round(blocks * block_bytes / (part_bytes("key") + part_bytes("rope")))
    assert times == math.ceil(heads / 64), f"each row is loaded {times} times"


def check_attention(source, kernel):
    loop, exits = main_loop(kernel)
    assert not _matches("exec", exits), "the main loop's steps are not known to be uniform"
    check_loads_in_flight(source, loop)
    if source.target.arch == "gfx950":
        assert _matches("16x16x32", loop), "the main loop lacks gfx950's MFMA"
    if source.name == "decode":
        if constant(source, "is_latent") == "true":
            check_latent_rows_are_loaded_once_for_64_heads(source, loop)
        is_alone = _number(source, "config.rows") > 32
        assert is_alone or kernel.registers <= 256, "a second block does not fit beside the first"
    homes = set(_matches(r"^v_writelane_b32 (v\d+)", kernel.instructions))
    used = set(_matches(r"^v_(?:writelane_b32|readlane_b32 \w+,) (v\d+)", loop))
    assert not homes & used, "the main loop spills scalar registers"


def check_rows_are_loaded_before_the_slot_is_tested(kernel):
    first_wait = next(i for i, line in enumerate(kernel.instructions) if "vmcnt" in line)
    assert 16 not in _loads(kernel.instructions[first_wait:]), "a row's load waits for the slot"


def check(source, kernels):
    for kernel in kernels:
        most = MOST_SCALAR_SPILLS if source.name.startswith("decode") else 0
        if source.name in ("decode", "prefill"):
            check_attention(source, kernel)
        assert kernel.scalar_spills <= most, f"{kernel.name} spills scalar registers"
        if "write_kernel" in kernel.name and source.name == "write":
            check_rows_are_loaded_before_the_slot_is_tested(kernel)
        if source.name == "batched_copy":
            assert kernel.shared_bytes == 0, "batched_copy keeps an array in shared memory"
