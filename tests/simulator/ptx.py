"""Turns preprocessed CUDA into C++ for the host: each inline PTX instruction becomes a statement.

To simulate another instruction, add its line to INSTRUCTIONS.
"""

import ast
import re

_INTEGER = r"(?P<T>[usb](?:16|32|64))"
_HALF = r"(?P<H>b?f16)"
_FLOAT8 = r"(?P<F>e4m3|e5m2)x2"
_SHARED = r"\.shared(?:::cta)?"
_MBARRIER = rf"(?:\.release|\.acquire)?(?:\.cta)?{_SHARED}\.b64"
_MATRICES = rf"\.sync\.aligned\.m8n8\.x(?P<N>[124])(?P<trans>\.trans)?{_SHARED}\.b16"
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_LOGIC = {"add": "+", "sub": "-", "and": "&", "or": "|", "xor": "^"}
_APPROXIMATIONS = {"ex2": "exp2f", "lg2": "log2f", "rcp": "1 / ", "rsqrt": "1 / sqrtf"}

# An opcode's pattern, and its C++ in the namespace of include/cuda/ptx.h. There $0 is the first
# operand, $3* those from the fourth on, and $T a group of the pattern. Brackets count for nothing.
INSTRUCTIONS = {
    r"bra(?:\.uni)?": "goto $0",
    r"mov\.(?P<T>[usbf](?:16|32|64))": "mov<$T>($0*)",
    r"selp\.[usbf]\d+": "$0 = $3 ? $1 : $2",
    **{rf"setp\.{op}\.{_INTEGER}": f"$0 = $T($1) {c} $T($2)" for op, c in _COMPARISONS.items()},
    **{rf"{op}\.{_INTEGER}": f"$0 = $1 {c} $2" for op, c in _LOGIC.items()},
    rf"(?P<op>min|max)\.{_INTEGER}": "$0 = $op($T($1), $T($2))",
    r"prmt\.b32": "prmt($0*)",
    r"lop3\.b32": "lop3($0*)",
    # Floats
    **{
        rf"{op}\.approx\.ftz\.f32": f"$0 = flushed({c}(flushed($1)))"
        for op, c in _APPROXIMATIONS.items()
    },
    r"tanh\.approx\.f32": "$0 = tanhf($1)",
    rf"add(?:\.rn)?\.{_HALF}x2": "$0 = fma<$H>($1, pack<$H>(1, 1), $2)",
    rf"sub(?:\.rn)?\.{_HALF}x2": "$0 = fma<$H>($2, pack<$H>(-1, -1), $1)",
    rf"mul(?:\.rn)?\.{_HALF}x2": "$0 = fma<$H>($1, $2, pack<$H>(-0.0, -0.0))",
    rf"fma\.rn\.{_HALF}x2": "$0 = fma<$H>($1*)",
    rf"cvt\.f32\.{_HALF}": "$0 = widen($H, $1)",
    rf"cvt\.rn\.{_HALF}\.f32": "$0 = narrow($H, $1)",
    rf"cvt\.rn\.{_HALF}x2\.f32": "$0 = pack<$H>($2, $1)",
    rf"cvt\.rn\.f16x2\.{_FLOAT8}": "$0 = pack<f16>(decode($F, $1 & 0xff), decode($F, $1 >> 8))",
    rf"cvt\.rn\.satfinite\.{_FLOAT8}\.f32": "$0 = saturated($F, $1) << 8 | saturated($F, $2)",
    # Blocks run one at a time, and there are no caches.
    r"griddepcontrol\.(?:wait|launch_dependents)|prefetch\.(?:global\.L2|tensormap)": "",
    r"atom\.acq_rel\.gpu\.global\.add\.u32": "$0 = atomic_add($1, $2)",
    r"ld\.acquire\.gpu\.global\.u32": "$0 = atomic_add($1, 0)",
    r"fence\.mbarrier_init\.release\.cluster": "",
    r"createpolicy\.fractional\.L2::evict_\w+\.b64": "$0 = 0",
    # Barriers
    r"bar\.sync": "named_barrier($0, $1, true)",
    r"bar\.arrive": "named_barrier($0, $1, false)",
    r"setmaxnreg\.inc\.sync\.aligned\.u32": "setmaxnreg($0, true)",
    r"setmaxnreg\.dec\.sync\.aligned\.u32": "setmaxnreg($0, false)",
    rf"fence\.proxy\.async(?:{_SHARED})?": "fence_proxy_async()",
    rf"mbarrier\.init{_MBARRIER}": "mbarrier_init($0*)",
    rf"mbarrier\.arrive{_MBARRIER}": "mbarrier_arrive($0*)",
    rf"mbarrier\.expect_tx(?:\.relaxed)?{_MBARRIER}": "mbarrier_expect_tx($0*)",
    rf"mbarrier\.arrive\.expect_tx{_MBARRIER}": "mbarrier_expect_tx($1*), mbarrier_arrive($0, $1)",
    rf"mbarrier\.try_wait\.parity{_MBARRIER}": "mbarrier_wait($1, $2), $0 = true",
    # Copies
    rf"cp\.async\.c[ag]{_SHARED}\.global(?:\.L2::\d+B)?": "cp_async($0*)",
    r"cp\.async\.commit_group": "cp_async_commit_group()",
    r"cp\.async\.wait_group": "cp_async_wait_group($0)",
    r"cp\.async\.wait_all": "cp_async_commit_group(), cp_async_wait_group(0)",
    rf"cp\.async\.mbarrier\.arrive\.noinc{_MBARRIER}": "cp_async_mbarrier_arrive_noinc($0)",
    r"cp\.async\.bulk\.tensor\.(?P<N>[1-5])d\.shared::(?:cluster|cta)\.global(?:\.tile)?"
    r"\.mbarrier::complete_tx::bytes": "tma_load<$N>($0*)",
    # Matrices
    rf"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.{_HALF}\.(?P=H)\.f32": "mma<$H>($0*)",
    rf"ldmatrix{_MATRICES}": 'ldmatrix<$N>(*"$trans", $0*)',
    rf"stmatrix{_MATRICES}": 'stmatrix<$N>(*"$trans", $0*)',
    r"movmatrix\.sync\.aligned\.m8n8\.trans\.b16": "$0 = movmatrix($1)",
    r"wgmma\.fence\.sync\.aligned": "wgmma_fence()",
    r"wgmma\.commit_group\.sync\.aligned": "wgmma_commit_group()",
    r"wgmma\.wait_group\.sync\.aligned": "wgmma_wait_group($0)",
    rf"wgmma\.mma_async\.sync\.aligned\.m64n(?P<N>\d+)k16\.f32\.{_HALF}\.(?P=H)": (
        "wgmma<$N, $H, $4, $5>($0, $1, $2, $3, $6*)"
    ),
}

_CACHE_HINT = ".L2::cache_hint"  # it adds a last operand
_CONSTRAINTS = {"h": "b16", "r": "b32", "l": "b64", "f": "f32"}
_REGISTERS = {"pred": "pred", "f32": "f32", "f16x2": "b32", "bf16x2": "b32"}
_STRING = r'"(?:\\.|[^"\\])*"'
_ASM = re.compile(r"\basm\s*(?:volatile\s*)?\(")
_NAME = re.compile(r'(?<![\w."])(?!ptx_|__|(?:if|goto|auto|return|true|false)\b)[A-Za-z]\w*')
_DYNAMIC_SHARED = re.compile(r"extern static (?:__attribute__\S+ )+([\w: ]+) (\w+)\[\];")


def translate(source):
    # Unrolling changes no result, and is most of the time that a kernel takes to compile.
    source = re.sub(r"(?m)^#pragma unroll.*", "", source)
    source = _DYNAMIC_SHARED.sub(r"\1* const \2 = (\1*)::simulator::dynamic_shared();", source)
    pieces, done = [], 0
    while found := _ASM.search(source, done):
        sections, end = _split(source, ":", found.end())
        blank_lines = "\n" * source.count("\n", found.start(), end)
        pieces += [source[done : found.start()], _asm(*sections).replace("\n", " "), blank_lines]
        done = end
    return "".join([*pieces, source[done:]])


def _split(text, separator, start=0):
    """The parts between separators outside any bracket, up to an unopened one, and its end."""
    parts, depth = [], 0
    for token in re.compile(rf"{_STRING}|[(){{}}{separator}]").finditer(text, start):
        depth += (token[0] in "({") - (token[0] in ")}")
        if depth < 0 or (depth == 0 and token[0] == separator):
            parts.append(text[start : token.start()].strip())
            start = token.end()
        if depth < 0:
            return parts, start
    return [*parts, text[start:].strip()], len(text)


def _list(text):
    return _split(text, ",")[0] if text.strip() else []


def _asm(template, outputs="", inputs="", clobbers=""):
    code = "".join(map(ast.literal_eval, re.findall(_STRING, template)))
    labels = "".join(f"__label__ ptx_{label};" for label in re.findall(r"(\w+):(?!:)\s", code))
    operands = [_bind(i, operand) for i, operand in enumerate(_list(outputs) + _list(inputs))]
    # Braces that open or close a scope stand at a statement's start.
    statements = [_statement(text.lstrip("{} \t\n")) for text in code.split(";")]
    # Whatever the statements name is the simulator's, though the kernel may have the same names.
    body = _NAME.sub(r"::simulator::ptx::\g<0>", "".join(statements))
    return f"do {{ {labels} {''.join(operands)} {body} }} while (false)"


def _bind(index, operand):
    mode, constraint, value = re.fullmatch(r'"([=+]?)&?(\w)"\s*(.*)', operand, re.DOTALL).groups()
    if constraint == "n":
        return f"constexpr auto ptx_{index} = {value};"
    kind, declared = ("output", "auto&") if mode else ("input", "auto")
    register = f"::simulator::ptx::{_CONSTRAINTS[constraint]}"
    return f"{declared} ptx_{index} = ::simulator::ptx::{kind}<{register}>{value};"


def _statement(text):
    if not text:
        return ""
    if label := re.match(r"(\w+):\s+(.*)", text, re.DOTALL):
        return f"ptx_{label[1]}:; {_statement(label[2])}"
    if guard := re.match(r"@(!?)(\w+)\s+(.*)", text, re.DOTALL):
        return f"if ({guard[1]}ptx_{guard[2]}) {{ {_statement(guard[3])} }}"
    if declared := re.match(r"\.reg\s*\.(\w+)\s+(.*)", text, re.DOTALL):
        kind = _REGISTERS.get(declared[1], f"b{declared[1][-2:]}")
        return "".join(f"{kind} ptx_{name};" for name in _list(declared[2]))
    opcode, rest = re.match(r"(\S+)(.*)", text, re.DOTALL).groups()
    operands = [_operand(one) for one in _list(re.sub(r"[\[\]]", "", rest))]
    return _instruction(opcode, operands[:-1] if _CACHE_HINT in opcode else operands) + ";"


def _operand(text):
    if text.startswith("{"):
        return f"List{{{', '.join('&' + _operand(one) for one in _list(text[1:-1]))}}}"
    if re.fullmatch(r"0[fF]\w{8}", text):
        return f"__uint_as_float(0x{text[2:]})"
    return "Sink{}" if text == "_" else re.sub(r"%|\b(?=[A-Za-z])", "ptx_", text)


def _instruction(opcode, operands):
    matches = (re.fullmatch(pattern, opcode.replace(_CACHE_HINT, "")) for pattern in INSTRUCTIONS)
    if not (found := next(filter(None, matches), None)):
        raise NotImplementedError(f"the simulator has no instruction {opcode}: see {__file__}")

    def fill(name):
        if name["group"]:
            return found[name["group"]] or ""
        index = int(name["index"])
        return ", ".join(operands[index:]) if name["onwards"] else operands[index]

    code = INSTRUCTIONS[found.re.pattern]
    return re.sub(r"\$(?:(?P<index>\d)(?P<onwards>\*)?|(?P<group>[A-Za-z]+))", fill, code)
