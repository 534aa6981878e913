"""The instructions of one function at which an interrupt can be raised and unwound correctly.

The analysis reads the loaded code object, because the source may be absent, or replaced by a deploy.
"""

import dis
import functools
import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import dropwhile, pairwise
from types import CodeType
from typing import Literal

_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "STORE_GLOBAL", "STORE_DEREF", "STORE_NAME")
_EFFECTS = (*_CALLS, *_STORES, "DELETE_ATTR", "DELETE_SUBSCR", "IMPORT_NAME", "GET_AWAITABLE")
_EXPRESSIONS = (*_CALLS, "BUILD_", "BINARY_OP")  # prefixes of the operations whose source range is one expression
_NAME_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR", "LOAD_SPECIAL")
_ACQUIRE_BY_RELEASE = {"release": "acquire", "putconn": "getconn", "task_done": "get"}


@dataclass(frozen=True)
class SafePoints:
    """The result of `find_safe_points`. Offsets are those of `frame.f_lasti`."""

    statements: frozenset[int]  # the first instruction of each statement that calls, awaits or stores non-locally
    for_loops: frozenset[int]  # the instruction at which each iteration starts
    while_loops: frozenset[int]
    cleanup_lines: frozenset[int]  # `except` and `finally` bodies, and from an unguarded acquire to its release
    callees: dict[int, tuple[str, ...]]  # the dotted name that each call instruction calls, such as (lock, acquire)
    function: _Function

    def contains(self, offset: int) -> bool:
        return offset in self.statements or offset in self.for_loops or offset in self.while_loops

    def predict_outcome(self, call_offset: int) -> Literal["interrupt", "return", "effect"]:
        """Return the worst-case outcome after the call at `call_offset` returns in an armed frame."""
        function = self.function
        pending, visited, may_return = [function.successors[call_offset]], set[int](), False
        while pending:
            if (offset := pending.pop()) in visited:
                continue
            visited.add(offset)
            instruction, is_cleanup = function.by_offset[offset], function.lines.get(offset) in self.cleanup_lines
            if instruction.opname.startswith(("RAISE", "RERAISE")) or (self.contains(offset) and not is_cleanup):
                continue
            is_release = (
                self.callees.get(offset, ("",))[-1] in _ACQUIRE_BY_RELEASE
                or instruction.positions in function.with_positions
            )
            if (instruction.opname in _EFFECTS and not is_release) or instruction.opname == "YIELD_VALUE":
                return "effect"
            may_return |= instruction.opname == "RETURN_VALUE"
            pending += [] if instruction.jump_target is None else [instruction.jump_target]
            pending += [] if instruction.opname.startswith(("JUMP", "RETURN")) else [function.successors[offset]]
        return "return" if may_return else "interrupt"


class _Function:
    """The instructions of a code object, with their lines and exception handlers."""

    def __init__(self, code: CodeType) -> None:
        bytecode = dis.Bytecode(code)
        self.instructions = list(dropwhile(lambda instruction: instruction.opname != "RESUME", bytecode))[1:]
        self.by_offset = {instruction.offset: instruction for instruction in self.instructions}
        self.lines = {
            instruction.offset: instruction.line_number for instruction in self.instructions if instruction.line_number
        }
        self.successors = {first.offset: second.offset for first, second in pairwise(self.instructions)}
        self.with_positions = {
            instruction.positions for instruction in self.instructions if instruction.opname == "LOAD_SPECIAL"
        }
        self._targets = {
            offset: entry.target
            for entry in bytecode.exception_entries  # type: ignore[attr-defined]
            for offset in range(entry.start, entry.end, 2)
        }
        # A handler is identified by its epilogue, the target that covers its whole body.
        self._epilogues = {
            self._targets[first.offset]: second.opname != "WITH_EXCEPT_START"
            for first, second in pairwise(self.instructions)
            if first.opname == "PUSH_EXC_INFO"
        }

    def get_opname(self, offset: int) -> str:
        while self.by_offset[offset].opname == "EXTENDED_ARG":
            offset = self.successors[offset]
        return self.by_offset[offset].opname

    def get_handlers(self, offset: int) -> tuple[set[int], set[int]]:
        """Return the handlers whose `try` body holds `offset`, and the `except` or `finally` bodies that hold it."""
        guarding, containing = set[int](), set[int]()
        while (target := self._targets.get(offset)) is not None:
            if self.by_offset[target].opname == "PUSH_EXC_INFO":
                guarding.add(target := self._targets[target])
            elif self._epilogues.get(target):
                containing.add(target)
            offset = target
        return guarding, containing


def _find_statements(function: _Function) -> set[int]:
    """Return statement offsets. One without side effects is omitted: it may be between an acquire and its `try`."""
    first_lines: dict[int, int] = {}  # of the statement that each continuation line belongs to
    for instruction in function.instructions:
        if (
            instruction.opname.startswith(_EXPRESSIONS)
            and instruction.positions
            and instruction.opname != "CALL_INTRINSIC_1"
        ):
            start, end = instruction.positions.lineno or 0, instruction.positions.end_lineno or 0
            first_lines |= {line: min(start, first_lines.get(line, start)) for line in range(start + 1, end + 1)}
    statements: dict[int, list[dis.Instruction]] = defaultdict(list)
    for offset, line in function.lines.items():
        if function.by_offset[offset].opname != "NOP":  # no handler covers the NOP of a `try`
            statements[first_lines.get(line, line)].append(function.by_offset[offset])
    return {
        instruction.offset
        for first, *others in statements.values()
        if any(instruction.opname in _EFFECTS for instruction in (first, *others))
        for instruction in (first, *others)
        if (instruction.opname, instruction.arg, instruction.positions)
        == (first.opname, first.arg, first.positions)  # duplicated by the compiler
    }


def _find_loops(function: _Function) -> set[int]:
    """Return loop offsets. A backward jump to a later line is omitted: it exits a handler that the compiler moved."""
    jumps = (jump for jump in function.instructions if jump.opname == "JUMP_BACKWARD")
    return {jump.argval for jump in jumps if function.lines.get(jump.argval, 0) <= (jump.line_number or math.inf)}


def _find_callees(function: _Function) -> dict[int, tuple[str, ...]]:
    """Map call offsets to dotted callee names. A call and the loads of its callee start at one source position."""
    callees: dict[int, tuple[str, ...]] = {}
    names: dict[object, tuple[str, ...]] = {}
    for instruction in function.instructions:
        start = instruction.positions and instruction.positions[::2]
        if instruction.opname in _CALLS:
            callees[instruction.offset] = names.pop(start, ("",))
        elif instruction.opname.startswith(_NAME_LOADS):
            name = instruction.argrepr if instruction.opname == "LOAD_SPECIAL" else instruction.argval
            names[start] = (*names.get(start, ()), name[0] if isinstance(name, tuple) else name)
    return callees


def _find_critical_sections(function: _Function, callees: dict[int, tuple[str, ...]]) -> dict[int, set[int]]:
    """Map the line of each acquire to the following lines at which an exception would skip its release."""
    calls = sorted({(function.lines.get(offset, 0), name[-1]) for offset, name in callees.items()})
    sections: dict[int, set[int]] = {}
    for release, acquire in _ACQUIRE_BY_RELEASE.items():
        unmatched: list[int] = []
        ends: dict[int, int] = {}
        for line, name in calls:
            if name == acquire:
                unmatched.append(line)
            elif name == release and unmatched:
                ends |= dict.fromkeys(unmatched, line)  # a later release replaces it for the outer ones
                unmatched.pop()
        for start, end in ends.items():
            section_lines = {offset: line for offset, line in function.lines.items() if start < line <= end}
            handlers = {
                handler
                for offset in section_lines
                if section_lines[offset] == end
                for handler in function.get_handlers(offset)[1]
            }
            guarded = {line for offset, line in section_lines.items() if handlers & function.get_handlers(offset)[0]}
            sections[start] = set(section_lines.values()) - guarded
    return sections


@functools.lru_cache(1024)
def _analyze_code(code: CodeType, code_id: int) -> SafePoints:
    function = _Function(code)
    statements, callees = _find_statements(function), _find_callees(function)
    sections = _find_critical_sections(function, callees)
    handler_lines = {line for offset, line in function.lines.items() if function.get_handlers(offset)[1]}
    loops = _find_loops(function) - {offset for offset, line in function.lines.items() if line in sections}
    for_loops = {offset for offset in loops if function.get_opname(offset) in ("FOR_ITER", "GET_ANEXT")}
    return SafePoints(
        frozenset(statements),
        frozenset(for_loops),
        frozenset(loops - for_loops),
        frozenset(handler_lines.union(*sections.values())),
        callees,
        function,
    )


def find_safe_points(code: CodeType) -> SafePoints:
    """Analyze `code`. The result is cached by identity, since equal code objects can differ in their lines."""
    return _analyze_code(code, id(code))
