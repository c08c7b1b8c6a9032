"""What a function writes to as it runs, such as call counters and lazily filled caches, found from its bytecode."""

import dis
import functools
from types import CodeType
from typing import Any, NamedTuple

ANY: Any = object()  # as the last step of a place: items of it are added or set
_CHANGES_A_CONTAINER = {"add", "append", "appendleft", "extend", "insert", "setdefault", "update"}
_SUM: Any = object()  # on the stack: the result of an operator
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME", "LOAD_FAST")
_PUSHES_NOTHING = ("POP_", "JUMP", "NOP", "PRECALL", "KW_NAMES", "EXTENDED_ARG", "RESUME", "NOT_TAKEN", "PUSH_NULL")

Place = tuple[Any, ...]  # a variable's name, then attributes and constant keys


class _Constant(NamedTuple):
    value: Any


class Uses(NamedTuple):
    written: frozenset[Place]
    counters: frozenset[Place]  # those of them that get the result of an operator
    attributes: frozenset[Place]  # that are read, and so may be methods that write


@functools.lru_cache(maxsize=4096)
def uses_of(code: CodeType) -> Uses:
    """A place that is overlooked stays in the fingerprint, which costs a miss and never a stale hit."""
    trace = _Trace()
    for instruction in dis.get_instructions(code):
        trace.follow(instruction)
    found = [trace.written - trace.converted, trace.counters, trace.attributes]
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            for places, more in zip(found, uses_of(inner), strict=True):
                places |= {place for place in more if place[0] not in inner.co_varnames}
    return Uses(*map(frozenset, found))


class _Trace:
    """Runs through the instructions once, with places in the place of values, and None for all else."""

    def __init__(self) -> None:
        self.written: set[Place] = set()
        self.counters: set[Place] = set()
        self.converted: set[Place] = set()  # as by `model = model.to(device)`, after which the weights still count
        self.attributes: set[Place] = set()
        self._operands: set[Place] = set()  # of the statement or branch under way
        self._stack: list[Any] = []
        self._locals: dict[str, Any] = {}

    def follow(self, instruction: dis.Instruction) -> None:
        name, argument = instruction.opname, instruction.argval
        effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        stack = self._stack
        stack[:0] = [None] * (8 - len(stack))
        top, below = stack[-1], stack[-2]
        if name.startswith(_LOADS):
            variables = argument if isinstance(argument, tuple) else (argument,)
            stack += [None] * (effect - len(variables)) + [self._locals.get(each, (each,)) for each in variables]
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(_Constant(argument))
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            if argument in _CHANGES_A_CONTAINER:
                self._write(_within(top, ANY), None)
            if place := _within(top, argument):
                self.attributes.add(place)
            stack[-1:] = [None] * effect + [place]
        elif name == "BINARY_SUBSCR" or (name == "BINARY_OP" and instruction.argrepr == "[]"):
            stack[-2:] = [_within(below, top.value) if isinstance(top, _Constant) else None]
        elif name == "BINARY_OP":
            stack[-2:] = [_SUM]
        elif name in ("PRECALL", "CALL") and argument == 1 and ("type",) in stack[-3:-1]:
            stack[:] = [*stack[: effect - 1], _within(top, "__class__")]
        elif name == "CALL" and type(top) is tuple and top[-1] == "__class__":  # the rest of a call that PRECALL began
            stack[:] = [*stack[: effect - 1], top]
        elif name == "COPY" and argument <= len(stack):
            stack.append(stack[-argument])
        elif name == "SWAP" and argument <= len(stack):
            stack[-1], stack[-argument] = stack[-argument], top
        else:
            if name in ("STORE_GLOBAL", "STORE_DEREF"):
                self._write((argument,), top)
            elif name == "STORE_FAST":
                self._locals[argument] = top
            elif name == "STORE_ATTR":
                self._write(_within(top, argument), below)
            elif name == "STORE_SUBSCR":
                self._write(_within(below, top.value if isinstance(top, _Constant) else ANY), stack[-3])
            stack[:] = stack + [None] * effect if effect >= 0 else stack[:effect]
            if stack and not name.startswith(("STORE_", *_PUSHES_NOTHING)):
                stack[-1] = None
        if name.startswith(("STORE_", "POP_", "JUMP")):
            self._operands.clear()
        elif stack and type(stack[-1]) is tuple:
            self._operands.add(stack[-1])

    def _write(self, place: Place | None, value: Any) -> None:
        if place is None:
            return
        self.written.add(place)
        if value is _SUM:
            self.counters.add(place)
        elif place in self._operands:
            self.converted.add(place)


def _within(place: Any, step: Any) -> Place | None:
    return (*place, step) if type(place) is tuple and not isinstance(step, slice) else None
