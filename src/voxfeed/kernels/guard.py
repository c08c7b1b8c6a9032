"""Makes it safe to read a mapped file directly. Linux only.

Touching a page that the file no longer has raises SIGBUS. A reader posts the range that it is about to touch. For a
fault in such a range, the handler counts it and maps a page of zeros there, and the reader then discards what it read.
Any other fault goes to whichever handler there was before.
"""

import mmap
import os
import signal
from typing import Any

import numpy as np
from llvmlite import binding
from numba import types

from voxfeed.kernels.jit import Operation, subroutine
from voxfeed.kernels.pointers import address_of, claim, copy_items, ints, local_words, shift, symbol, words

_sigaction: Any = types.ExternalFunction("sigaction", types.intc(types.intc, types.intp, types.intp))
_raise: Any = types.ExternalFunction("raise", types.intc(types.intc))
map_memory: Any = types.ExternalFunction("mmap", types.intp(*[types.intp] * 2, *[types.intc] * 3, types.int64))

# Words of a `struct sigaction`, as x86-64 and AArch64 have it, and of a `siginfo_t`.
_ACTION_WORDS, _ACTION_FLAGS, _WITH_INFO_ON_ANY_STACK = 20, 17, 0x08000004
_CODE, _FAULT_ADDRESS = 2, 2
_BUS_ERROR = int(getattr(signal, "SIGBUS", 0))
READ_ONLY, _ZEROS_IN_PLACE = getattr(mmap, "PROT_READ", 0), 0x32

FAULTS, _HANDLER, _PAGE_BYTES, _PASSED_ON, _FORMER, _POSTS = 0, 1, 2, 3, 4, 32
_POST_COUNT, _POST_WORDS = 512, 8  # a post is a flag, a start and a stop, on a cache line of its own
state = np.zeros(_POSTS + _POST_COUNT * _POST_WORDS, np.int64)
state[_PAGE_BYTES] = mmap.PAGESIZE
binding.add_symbol("voxfeed_guard", state.ctypes.data)
guard_state = symbol("voxfeed_guard")
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: state[_POSTS:].fill(0))


@Operation
def _handle(_: Any, info: Any) -> int:
    shared, address, is_fault = guard_state(), info[_FAULT_ADDRESS], ints(info)[_CODE] > 0
    for number in range(_POST_COUNT if is_fault else 0):
        post = shift(shared, _POSTS + number * _POST_WORDS)
        if post[1] <= address < post[2]:
            shared[FAULTS] += 1
            page = shared[_PAGE_BYTES]
            if map_memory(address - address % page, page, READ_ONLY, _ZEROS_IN_PLACE, -1, 0) != -1:
                return 0
    if shared[_PASSED_ON]:  # the former handler has passed it back, so the default is left
        for word in range(_ACTION_WORDS):
            shared[_FORMER + word] = 0
    shared[_PASSED_ON] = 1
    _sigaction(_BUS_ERROR, address_of(shared) + 8 * _FORMER, 0)
    if not is_fault:  # a fault comes again by itself
        _raise(_BUS_ERROR)
    return 0


def prepare() -> None:
    state[_HANDLER] = _handle.address()


@subroutine
def take_post() -> Any:
    """Where a thread posts its ranges, or null if it may not read maps. It clears the post's three words after use."""
    shared, action = guard_state(), local_words(_ACTION_WORDS)
    if not shared[_HANDLER] or _sigaction(_BUS_ERROR, 0, address_of(action)):
        return words(0)
    if action[0] != shared[_HANDLER]:  # faulthandler and torch's workers set their own at any time
        copy_items(shift(shared, _FORMER), action, _ACTION_WORDS)
        action[0], action[_ACTION_FLAGS], shared[_PASSED_ON] = shared[_HANDLER], _WITH_INFO_ON_ANY_STACK, 0
        if _sigaction(_BUS_ERROR, address_of(action), 0):
            return words(0)
    for number in range(_POST_COUNT):
        post = shift(shared, _POSTS + (number + (address_of(action) >> 12)) % _POST_COUNT * _POST_WORDS)
        if claim(post):
            return post
    return words(0)
