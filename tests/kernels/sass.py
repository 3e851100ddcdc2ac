"""Read a compiled kernel's machine code."""

import re
import subprocess
import tempfile

import triton

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([A-Z][\w.]*)\s*([^;]*);")
_WAIT = re.compile(r"gsb0, (0x[0-9a-f]+)")


def _cuobjdump(kernel, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True)


def listing(kernel):
    return _cuobjdump(kernel, "-sass")


def spilled_bytes(kernel):
    return int(re.search(r"STACK:(\d+)", _cuobjdump(kernel, "-res-usage"))[1])


def instructions(text):
    """Each address's (conditional, opcode, operands)."""
    found = _INSTRUCTION.findall(text)
    return {int(at, 16): (bool(guard), opcode, rest.split(", ")) for at, guard, opcode, rest in found}


def _written(opcode, operands):
    """The general registers that an instruction writes."""
    if opcode.startswith(("ST", "LDGSTS", "RED", "BAR", "UTMA", "R2UR", "R2P")) or "GMMA" in opcode:
        return set()
    after_predicates = [each for each in operands if not re.fullmatch(r"!?U?P(T|\d+)", each)]
    sets_only_predicates = "SETP" in opcode or opcode.startswith(("PLOP", "FCHK"))
    if sets_only_predicates or not after_predicates or not (first := re.fullmatch(r"R(\d+)", after_predicates[0])):
        return set()
    count = 1
    if opcode.startswith("LDSM"):
        count = int(opcode[-1]) if opcode[-2] == "." else 1
    elif ".128" in opcode:
        count = 4
    elif ".64" in opcode or ".WIDE" in opcode or opcode == "CS2R":
        count = 2
    return set(range(int(first[1]), int(first[1]) + count))


def overwritten_operands(text):
    """The addresses of instructions that write a register which a warpgroup MMA may still be reading.

    It follows every path through the code, keeping the A operands of each batch of MMAs that is in flight.
    """
    code = instructions(text)
    faults, seen, pending = set(), set(), [(0, (), frozenset())]
    while pending:
        state = pending.pop()
        at, batches, open_batch = state
        if state in seen or at not in code:
            continue
        seen.add(state)
        conditional, opcode, operands = code[at]
        if _written(opcode, operands) & open_batch.union(*batches):
            faults.add(at)
        if "GMMA" in opcode:
            if first := re.fullmatch(r"R(\d+)", operands[1]):
                open_batch |= set(range(int(first[1]), int(first[1]) + 4))
            if "gsb0" in operands[-1]:  # the last of its batch
                batches, open_batch = (*batches, open_batch)[-8:], frozenset()
        elif opcode.startswith("WARPGROUP.DEPBAR"):
            allowed = int(_WAIT.search(", ".join(operands))[1], 16)
            batches = batches[-allowed:] if allowed else ()
        if opcode.startswith("BRA"):
            pending.append((int(operands[-1], 16), batches, open_batch))
        ends_here = opcode in ("BRA", "EXIT") and not conditional and len(operands) == 1
        if not ends_here:
            pending.append((at + 16, batches, open_batch))
    return sorted(faults)
