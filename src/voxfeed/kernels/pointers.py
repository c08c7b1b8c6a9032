"""Typed pointers for the engine's operations, which get their arrays as addresses.

Code without array types compiles several times sooner, and any operation can then be called through one signature.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_WORD, _BYTES = ir.IntType(64), ir.IntType(8).as_pointer()


def _intrinsic(typing: Callable[..., Any]) -> Any:
    return intrinsic(prefer_literal=True)(typing)


def _cast(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    value, wanted = arguments[-1], context.get_value_type(signature.return_type)
    return builder.inttoptr(value, wanted) if isinstance(value.type, ir.IntType) else builder.bitcast(value, wanted)


def _allocate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    element = context.get_data_type(signature.return_type.dtype)
    with builder.goto_entry_block():
        memory = builder.alloca(element, size=signature.args[-1].literal_value)
    memory.align = 32
    return memory


def _pointers_to(element: Any) -> tuple[Any, Any]:
    """One function for an address or another pointer as this type, and one for an array on the thread's stack."""
    pointer = types.CPointer(element)
    return (
        _intrinsic(lambda context, value: (pointer(types.unliteral(value)), _cast)),
        _intrinsic(lambda context, count: (pointer(count), _allocate)),
    )


words, local_words = _pointers_to(types.int64)
reals, local_reals = _pointers_to(types.float64)
floats, local_floats = _pointers_to(types.float32)
ints, local_ints = _pointers_to(types.int32)
octets = _pointers_to(types.uint8)[0]
like = _intrinsic(lambda context, pointer, address: (pointer(pointer, types.int64), _cast))
local_like = _intrinsic(lambda context, pointer, count: (pointer(pointer, count), _allocate))


@_intrinsic
def shift(context: Any, pointer: Any, count: Any) -> Any:
    return pointer(pointer, types.int64), lambda context, builder, signature, given: builder.gep(given[0], given[1:])


@_intrinsic
def opaque(context: Any, number: Any) -> Any:
    """The same int, hidden from the compiler, which would otherwise unroll a loop of that many vectorised ones."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.asm(ir.FunctionType(_WORD, [_WORD]), "", "=r,0", given, side_effect=False)

    return types.int64(types.int64), generate


@_intrinsic
def address_of(context: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda context, builder, signature, given: builder.ptrtoint(given[0], _WORD)


@_intrinsic
def item_bytes(context: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda *_: _WORD(pointer.dtype.bitwidth // 8)


@_intrinsic
def holds_floats(context: Any, pointer: Any) -> Any:
    return types.boolean(pointer), lambda *_: ir.IntType(1)(isinstance(pointer.dtype, types.Float))


@_intrinsic
def copy_items(context: Any, target: Any, source: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, given: Any) -> None:
        cgutils.raw_memcpy(builder, given[0], given[1], given[2], target.dtype.bitwidth // 8)

    return types.void(target, source, types.int64), generate


@_intrinsic
def copy_pair(context: Any, target: Any, place: Any, source: Any, index: Any) -> Any:
    """Copies two neighbours from `source[index]` to pair `place` of the target, in one load."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> None:
        pair = ir.IntType(2 * source.dtype.bitwidth).as_pointer()
        value = builder.load(builder.bitcast(builder.gep(given[2], [given[3]]), pair), align=1)
        builder.store(value, builder.gep(builder.bitcast(given[0], pair), [given[1]]), align=1)

    return types.void(target, types.int64, source, types.int64), generate


@_intrinsic
def as_float32(context: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.bitcast(given[0], ir.FloatType())

    return types.float32(types.uint32), generate


@_intrinsic
def prefetch(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, given: Any) -> None:
        number = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [_BYTES, number, number, number])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(given[0], _BYTES), number(0), number(3), number(1)])

    return types.void(types.int64), generate


@_intrinsic
def call(context: Any, operation: Any, row: Any) -> Any:
    """Runs the operation at that address on a row."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        kind = ir.FunctionType(_WORD, [given[1].type] * 2)
        return builder.call(builder.inttoptr(given[0], kind.as_pointer()), [given[1], given[1].type(None)])

    return types.int64(types.int64, row), generate


@_intrinsic
def call_function(context: Any, function: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Calls the C function at that address, which takes up to four pointers or integers."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.call(builder.inttoptr(given[0], ir.FunctionType(_WORD, [_WORD] * 4).as_pointer()), given[1:])

    return types.int64(*[types.int64] * 5), generate


@_intrinsic
def claim(context: Any, pointer: Any) -> Any:
    """Turns a word from 0 to 1, atomically. False if it was not 0."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(given[0], _WORD(0), _WORD(1), "seq_cst"), 1)

    return types.boolean(pointer), generate


def symbol(name: str) -> Any:
    """A function that gives the words which `llvmlite.binding.add_symbol` has named so. Cached code can use it."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.module.globals.get(name) or ir.GlobalVariable(builder.module, _WORD, name)

    return _intrinsic(lambda context: (types.CPointer(types.int64)(), generate))
