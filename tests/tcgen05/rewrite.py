"""Rewrites PTX for Blackwell into PTX for Hopper that calls the emulator.

Blackwell's own instructions are replaced. Barriers and writes to shared memory stay, with a call
beside them that tells the emulator. What is neither known here nor to Hopper fails to assemble.
"""

import re
from dataclasses import dataclass
from itertools import count

PTX_VERSION = "8.8"
KINDS = ("copy", "f16", "f8f6f4", "mxf8f6f4", "mxf4", "mxf4_block16")  # as in state.cuh
NO_HALVES = "0xffffffff"
COLUMN_BYTES = 512  # of the emulated tensor memory

STATEMENT = re.compile(r"(?<![\w.%$:@!])(?:@(!?)([%\w]+)\s+)?([a-z][\w.:]*\w)(?=[\s;])([^;]*);")
OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s]+")
_labels = count()


class NotEmulated(Exception):
    pass


@dataclass(frozen=True)
class Instruction:
    opcode: str
    operands: list[str]
    issuing: tuple = (
        0,
        1,
    )  # whether the whole warp is sure to be there, and whether this lane issues

    def __str__(self):
        return f"{self.opcode} {', '.join(self.operands)};"

    def has(self, *qualifiers):
        return any(each in self.opcode.split(".") for each in qualifiers)

    def find(self, pattern):
        return re.search(pattern, self.opcode)[1]

    @property
    def group(self):
        return self.find(r"cta_group::(\d)")

    def require(self, condition):
        if not condition:
            raise NotEmulated(str(self))


class Wide(str):
    """An argument of 64 bits."""


class Flag(str):
    """An argument that is a predicate."""


def items(operand):
    return OPERAND.findall(operand[1:-1])


def move(register, operand):
    """Put a register of any width, a constant or an address in a register of 32 or 64 bits."""
    bits = 64 if isinstance(operand, Wide) else 32
    if isinstance(operand, Flag):
        return f"selp.u32 {register}, 1, 0, {operand};"
    base, _, offset = str(operand).strip("[]").replace(" ", "").partition("+")
    width = 64 if base.startswith("%rd") else 16 if base.startswith("%rs") else 32
    if base.startswith("%") and width != bits:
        code = f"cvt.u{bits}.u{width} {register}, {base};"
    else:
        code = f"mov.u{bits} {register}, {base};"
    return code + (f"add.s{bits} {register}, {register}, {offset};" if offset else "")


def call(function, *arguments, result=None):
    """`result` is a register, and Wide if it is one of 64 bits."""
    code = ""
    for index, argument in enumerate(arguments):
        bits = 64 if isinstance(argument, Wide) else 32
        code += f".reg .b{bits} value{index}; {move(f'value{index}', argument)}"
        code += f".param .b{bits} arg{index}; st.param.b{bits} [arg{index}], value{index};\n"
    names = ", ".join(f"arg{index}" for index in range(len(arguments)))
    if result is None:
        return f"{{ {code} call {function}, ({names}); }}\n"
    bits = 64 if isinstance(result, Wide) else 32
    return (
        f"{{ {code} .param .b{bits} result; call (result), {function}, ({names});"
        f" ld.param.b{bits} {result}, [result]; }}\n"
    )


def mma(op):
    d, a, b, instruction, *scales, accumulates = op.operands
    kind = op.find(r"kind::(\w+)").replace("mxf4nvf4", "mxf4")
    op.require(kind in KINDS and not op.has("ws", "sp", "ashift") and "collector" not in op.opcode)
    op.require(len(scales) == (2 if op.has("block_scale") else 0))
    if op.has("block16", "scale_vec::4X"):
        kind += "_block16"
    flags = (*op.issuing, KINDS.index(kind), op.group, int(a.startswith("[")), Flag(accumulates))
    return call("emulate_issue", *flags, Wide(a), Wide(b), d, instruction, *(scales or (0, 0)))


def copy(op):
    op.require(op.has("32x128b") and op.has("warpx4") and not op.has("b8x16"))
    destination, source = op.operands
    return call(
        "emulate_issue", *op.issuing, 0, op.group, 0, 0, Wide(0), Wide(source), destination, 0, 0, 0
    )


def load_or_store(op):
    op.require(op.has("32x32b", "16x32bx2") and not op.has("red", "pack::16b", "unpack::16b"))
    if op.has("ld"):
        registers, address, *half_offset = op.operands
        function, access = "emulate_load", "ld.volatile.b32 {register}, [words+{offset}];"
    else:
        address, *half_offset, registers = op.operands
        function, access = "emulate_store", "st.volatile.b32 [words+{offset}], {register};"
    registers = items(registers)
    arguments = (address, len(registers), *(half_offset or [NO_HALVES]))
    accesses = (
        access.format(register=each, offset=COLUMN_BYTES * i) for i, each in enumerate(registers)
    )
    return ".reg .b64 words;" + call(function, *arguments, result=Wide("words")) + "".join(accesses)


def bulk_copy(op):
    destination, source, *rest = op.operands
    size, tensor_map = (0, Wide(items(source)[0])) if op.has("tensor") else (rest.pop(0), Wide(0))
    barrier = rest[0]
    ranks = rest[1] if op.has("multicast::cluster") else 0
    observed = call("observe_copy", destination, barrier, size, tensor_map, ranks)
    opcode = re.sub(r"\.cta_group::\d", "", op.opcode)
    if not op.has("cta_group::2"):
        return observed + str(Instruction(opcode, op.operands))
    op.require(not op.has("multicast::cluster"))
    return (
        f"{observed} .reg .b32 landed;"
        + call("emulate_pair_copy", destination, tensor_map, result="landed")
        + str(Instruction(opcode, [destination, source, "[landed]", *rest[1:]]))
        + call("emulate_forward", "landed", barrier, tensor_map)
    )


def barrier(op):
    op.require(not op.has("red"))
    name = (
        ("key_of_cluster_barrier",)
        if op.has("cluster")
        else ("key_of_named_barrier", op.operands[0])
    )
    return (
        f".reg .b32 key; {call(*name, result='key')}"
        + ("" if op.has("wait") else call("observe_arrival", "key"))
        + str(op)
        + ("" if op.has("arrive") else call("observe_passage", "key"))
    )


def arrive(op, address):
    allowed = call("observe_mbarrier_arrival", address, result="allowed")
    return f".reg .b32 allowed; .reg .pred go; {allowed} setp.ne.b32 go, allowed, 0; @go {op}"


def try_wait(op):
    complete, address = op.operands[:2]
    return (
        f"{op} .reg .b32 passed;"
        + call("observe_wait", address, Flag(complete), result="passed")
        + f"setp.ne.b32 {complete}, passed, 0;"
    )


def write(op):
    lanes = 8 * int(op.find(r"\.x(\d)")) if op.has("stmatrix") else 32
    return call("observe_write", op.operands[0], lanes) + str(op)


def send(op):
    address, _, barrier = op.operands
    return call("observe_write", address, 32) + call("observe_arrival", barrier) + str(op)


def store_sector(op):
    address, words = op.operands[0].strip("[]"), items(op.operands[1])
    return "".join(
        f"st.global.v4.b32 [{address}+{4 * first}], {{{', '.join(words[first : first + 4])}}};"
        for first in (0, 4)
    )


def add_widened(op):
    result, term, total = op.operands
    widened = f"cvt.f32.{op.find(r'(b?f16)$')} widened, {term};"
    return f".reg .f32 widened; {widened} add.rn.f32 {result}, widened, {total};"


def three_way(op):
    if len(op.operands) == 3:
        return None
    result, a, b, c = op.operands
    return f".reg .f32 first; {op.opcode} first, {a}, {b}; {op.opcode} {result}, first, {c};"


def paired_arithmetic(op):
    result, *sources = op.operands
    code = f".reg .f32 low<{len(sources)}>, high<{len(sources)}>;"
    code += "".join(f"mov.b64 {{low{i}, high{i}}}, {each};" for i, each in enumerate(sources))
    for half in ("low", "high"):
        halves = [f"{half}{i}" for i in range(len(sources))]
        code += str(Instruction(op.opcode.replace("f32x2", "f32"), [f"{half}0", *halves]))
    return code + f"mov.b64 {result}, {{low0, high0}};"


def refuse(op):
    op.require(False)


# The first whose pattern starts the opcode applies.
RULES = {
    r"tcgen05\.alloc": lambda op: call("emulate_alloc", op.group, *op.operands),
    r"tcgen05\.dealloc": lambda op: call("emulate_dealloc", op.group, *op.operands),
    r"tcgen05\.relinquish": lambda op: call("emulate_relinquish"),
    r"tcgen05\.mma": mma,
    r"tcgen05\.cp": copy,
    r"tcgen05\.commit": lambda op: call("emulate_commit", *op.issuing, *[*op.operands, 0][:2]),
    r"tcgen05\.(ld|st)\.": load_or_store,
    r"tcgen05\.wait::ld": lambda op: call("emulate_wait_for_loads"),
    r"tcgen05\.wait::st": lambda op: call("emulate_wait_for_stores"),
    r"tcgen05\.fence::before": lambda op: call("emulate_fence_before"),
    r"tcgen05\.fence::after": lambda op: call("emulate_fence_after"),
    r"tcgen05": refuse,
    r"cp\.async\.bulk\..*mbarrier::complete_tx": bulk_copy,
    r"(bar|barrier)\.(cta\.|cluster\.)?(sync|arrive|wait|red)": barrier,
    r"mbarrier\.arrive": lambda op: arrive(op, op.operands[1]),
    r"cp\.async\.mbarrier\.arrive": lambda op: arrive(op, op.operands[0]),
    r"mbarrier\.(try|test)_wait": try_wait,
    r"st\.(\w+\.)*shared|stmatrix|cp\.async\.c[ag]": write,
    r"st\.async": send,
    r"st\.global\.v8\.b32$": store_sector,
    r"add\.rn\.f32\.b?f16$": add_widened,
    r"fence\.proxy\.async(?!\.global)": lambda op: call("observe_proxy_fence") + str(op),
    r"(max|min)\..*f32$": three_way,
    r"\w+\..*f32x2$": paired_arithmetic,
    r"setmaxnreg": lambda op: "",  # the emulator needs registers of its own
    r"exit$": lambda op: call("observe_exit") + str(op),
}


def rewrite_statement(statement):
    negated, predicate, opcode, operands = statement.groups()
    rule = next((rule for pattern, rule in RULES.items() if re.match(pattern, opcode)), None)
    operands = OPERAND.findall(operands)
    if predicate and not negated and re.match(r"tcgen05\.(mma|cp|commit)", opcode):
        # Every lane makes the call, so that they can share the work.
        before = statement.string[max(statement.start() - 100, 0) : statement.start()]
        elected = f"elect.sync _|{predicate}, 0xffffffff;" in before
        return rule(Instruction(opcode, operands, (int(elected), Flag(predicate))))
    code = rule and rule(Instruction(opcode, operands))
    if code is None:
        return statement[0]
    if predicate is None:
        return f"{{ {code} }}"
    label = f"skip_{next(_labels)}"
    return f"@{'' if negated else '!'}{predicate} bra {label};\n{{ {code} }}\n{label}:\n"


def body_of(ptx):
    """Without comments, debugging information and the directives that name the target."""
    ptx = re.sub(r"//.*", "", ptx)
    ptx = re.sub(r"\.section\s+\.debug[^}]*}", "", ptx)
    return re.sub(r"(?m)^\s*\.(version|target|address_size|loc|file)\s.*", "", ptx)


def rewrite(ptx, emulator):
    """One module from the PTX of a kernel and that of the emulator."""
    kernel = body_of(ptx)
    if len(set(re.findall(r"tcgen05\S*cta_group::(\d)", kernel))) > 1:
        raise NotEmulated("a kernel's tcgen05 instructions must all have the same cta_group")
    functions = re.split(r"(?=\.(?:entry|func)\b)", kernel)
    kernel = "".join(
        re.sub(r"\bret;", "exit;", each) if each.startswith(".entry") else each
        for each in functions
    )
    head = f".version {PTX_VERSION}\n.target sm_90a\n.address_size 64\n"
    return head + body_of(emulator) + STATEMENT.sub(rewrite_statement, kernel)
