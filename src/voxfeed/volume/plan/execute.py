"""Running plans. One call to the kernels lowers and runs any number of windows, and comes back for Python's part."""

import copy
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from voxfeed import kernels
from voxfeed.errors import Cancelled
from voxfeed.io.chunks import ChunkCache
from voxfeed.kernels import rows
from voxfeed.kernels.rows import address
from voxfeed.memory.budget import Budget
from voxfeed.memory.limits import require_memory
from voxfeed.memory.scratch import borrow, borrowed_bytes, give_back
from voxfeed.memory.sizes import KIB, MIB
from voxfeed.util.windows import Shape, Window, relative, size_of, tiles
from voxfeed.volume.plan.steps import Plan, Step
from voxfeed.volume.plan.workspace import LARGEST_TILE, Workspace, common_cache, staging_bytes

_DTYPES = {number: dtype for dtype, number in rows.TYPES.items()}
_BRIEF_VOXELS = 256 * KIB  # a copy of fewer takes less than getting the GIL back may
_WHOLE = struct.Struct("=q40x4q40xq")  # a job for all of a plan
_NO_MORE_PIECES = bytes(8)
_operations = np.zeros(16 * rows.READ, np.int64)  # their addresses, by operation and type, once they are compiled
_OPERATIONS_ADDRESS = address(_operations)


def _compiled(entry: int) -> int:
    operation, variant = divmod(entry, 16)
    if operation == rows.READ_RAW:
        kernels.guard.prepare()
    module, name = {
        rows.WARP: ("lower_warp", "lower_warp"),
        rows.STAGE: ("lower_staged", "lower_staged"),
        rows.COPY: ("copy", "copy"),
        rows.CONVERT: ("copy", "convert_half" if variant == rows.FLOAT16 else "convert"),
        rows.READ_RAW: ("pread", "read_raw"),
        rows.PHASES: ("resample", "phases"),
        rows.TRILINEAR: ("resample", "trilinear"),
        rows.NEAREST: ("resample", "nearest"),
        rows.PAINT: ("resample", "paint"),
        rows.PAINT_BENT: ("resample", "paint_bent"),
        rows.SEPARABLE: ("separable", "separable"),
        rows.SEPARABLE_NEAREST: ("separable", "separable_nearest"),
        rows.COARSEN: ("separable", "coarsen"),
        rows.RESIZE_BY_ORDER: ("orders", "resize_by_order"),
        rows.BLEND_LABELS: ("orders", "blend_labels"),
        rows.NOISE: ("voxels", "add_noise"),
        rows.BLUR: ("voxels", "blur"),
        rows.INTERVALS: ("voxels", "intervals"),
    }[operation]
    dtype = "uint16" if variant == rows.FLOAT16 else _DTYPES[variant].name
    dtype = "int64" if operation in (rows.WARP, rows.STAGE, rows.READ_RAW) else dtype
    found = _operations[entry] = getattr(getattr(kernels, module), name).address(dtype)
    return found


def _table_of(words: bytes) -> np.ndarray:
    """NumPy would hand the GIL over to copy even a small table."""
    return np.frombuffer(bytearray(words), np.int64).reshape(-1, rows.JOB_WORDS)


class Jobs:
    """The whole of one patch of each plan, or the windows given. Before they run, each is aimed at an array."""

    def __init__(self, plans: Sequence[Plan], patches: Any = 0, windows: Sequence[Window] | None = None) -> None:
        self.steps: list[Step] = []
        wholes = dict.fromkeys(plans, b"")
        for plan in wholes:
            self.steps += plan.steps
            wholes[plan] = _WHOLE.pack(len(self.steps) - 1, *plan.shape, rows.TYPES[plan.dtype])
        self.table = _table_of(b"".join([wholes[plan] for plan in plans]))
        self.table[:, rows.PATCH] = patches
        if windows:
            self.table[:, rows.START : rows.OUT] = [[s.start for s in w] + [s.stop for s in w] for w in windows]
        self.words = b"".join([step._words or step.words() for step in self.steps])
        self.longest = max([len(plan.steps) for plan in wholes], default=0)
        self.outs: list[tuple[Any, np.ndarray]] = []
        self.sources = {number: step.source for number, step in enumerate(self.steps) if step.source}
        self.decodes = False  # whether a dry run has found reads that Python would do
        self.arena_bytes: dict[int, int] = {}  # by the size of tiles

    def expect(self, which: Any, dtype: np.dtype) -> None:
        """Says that those jobs' arrays will be of this dtype, which counts for their scratch."""
        self.table[which, rows.OUT_TYPE] = rows.TYPES.get(dtype, rows.OTHER_TYPE)

    def unaimed(self) -> "Jobs":
        """A copy, to aim at other arrays."""
        jobs = copy.copy(self)
        jobs.table, jobs.outs = _table_of(self.table.tobytes()), []
        return jobs

    def aim(self, which: Any, out: np.ndarray, places: Any = 0) -> None:
        """Those jobs are to fill the (C, Z, Y, X) arrays `out[places]`, from the start of each axis."""
        self.table[which, rows.OUT] = address(out) + places * out.strides[0]
        self.table[which, rows.OUT_STRIDES : rows.JOB_WORDS] = (
            *out.strides[1:],
            rows.TYPES.get(out.dtype, rows.OTHER_TYPE),
        )
        self.outs.append((which, out))

    def scratch(self, tile_bytes: int, chunks: ChunkCache) -> int:
        """The most that one thread allocates for them, if the cache has room for nothing new."""
        largest = self._dry_run(tile_bytes).steps[:, rows.LARGEST : rows.LARGEST + 4].tolist()
        reading = decoding = measuring = 0
        for number, (step, size) in enumerate(zip(self.steps, largest, strict=True)):
            if source := step.source:
                reading = max(reading, source.scratch(size, tile_bytes)) if size[0] else reading
                if not (source.grain and chunks.is_held(source.kept_as)):
                    decoding, self.decodes = max(decoding, source.decode_bytes), self.decodes or size[0] > 0
            elif step.function:
                nbytes = step.function.scratch(size)
                reading = max(
                    reading, min(nbytes, staging_bytes(tile_bytes)) if step.kind == rows.EDIT_STEP else nbytes
                )
            if step.measurement and not step.measurement.is_known(step):
                measuring = max(measuring, step.measurement.scratch(self.input_of(number), tile_bytes, chunks))
        return borrowed_bytes(self.arena_bytes[tile_bytes]) + max(reading + decoding, measuring)

    def reads(self) -> np.ndarray:
        """The windows of sources that Python would be asked for, as jobs, each with its own job's number as PATCH."""
        count = len(self.table) + 1
        while True:
            log = np.empty((count := 4 * count, rows.JOB_WORDS), np.int64)
            if room := self._dry_run(1 << 60, log).state[rows.LOG_ROOM]:
                return log[:-room]

    def input_of(self, number: int) -> Plan:
        return Plan(tuple(self.steps[number + 1 - self.steps[number].length : number]))

    def run(self, work: Workspace, which: Any = None) -> dict[int, BaseException]:
        """Runs all, or those in a range or a list. Returns the error of each that failed. Threads may share this."""
        if work.tile_bytes not in self.arena_bytes:
            self._dry_run(work.tile_bytes)
        run, lent = _Run(self, which, work.tile_bytes), work.chunks.lend([s.kept_as for s in self.sources.values()])
        try:
            for (number, source), chunk in zip(self.sources.items(), lent, strict=True):
                if chunk is not None and (array := chunk.array) is not None:
                    field, values = (rows.MAPS, ()) if source.layout else (rows.MEMORY, array.strides)
                    run.steps[number, field : field + 1 + len(values)] = address(array), *values
            return run.finish(work)
        finally:
            work.chunks.unpin([chunk for chunk in lent if chunk is not None])

    def _dry_run(self, tile_bytes: int, log: np.ndarray | None = None) -> "_Run":
        run = _Run(self, None, tile_bytes)
        run.state[rows.IS_DRY : rows.NEXT_JOB] = (1, 0, 0) if log is None else (1, address(log), len(log))
        while (status := kernels.run.run(run.address, brief=True)) != rows.DONE:
            run.provide(status)
        self.arena_bytes[tile_bytes] = int(run.state[rows.NEEDED])
        return run


class _Run:
    """One thread's way through some jobs. To a source, it is the Target of the row at hand."""

    window: Window

    def __init__(self, jobs: Jobs, which: range | list[int] | None, tile_bytes: int) -> None:
        self._jobs, self._which = jobs, range(len(jobs.table)) if which is None else which
        chosen = slice(self._which.start, self._which.stop) if isinstance(self._which, range) else self._which
        self._table = table = jobs.table[chosen]
        self.steps = np.frombuffer(bytearray(jobs.words), np.int64).reshape(-1, rows.STEP_WORDS)
        self.state = np.empty(rows.STATE_WORDS + (2 * jobs.longest + 16) * rows.ROW_WORDS, np.int64)
        described = address(self.steps), address(table), len(table), _OPERATIONS_ADDRESS, 0, 0, tile_bytes
        self.state[: rows.STATE_WORDS] = *described, jobs.longest + 8, 0, 0, 0, 0, 0, 0, 0
        self.address = address(self.state)
        self._arena: np.ndarray | None = None

    def provide(self, status: int) -> None:
        """An operation's code, or a deeper stack. DEEPEST leaves room for all that lowering one row can push."""
        if status == rows.UNCOMPILED:
            _compiled(int(self.state[rows.MISSING]))
            return
        self.state = np.concatenate([self.state, np.empty(32 * rows.ROW_WORDS, np.int64)])
        self.state[rows.DEEPEST] += 32
        self.address = address(self.state)

    def finish(self, work: Workspace) -> dict[int, BaseException]:
        failures: dict[int, BaseException] = {}
        self._grow_arena(self._jobs.arena_bytes[work.tile_bytes])
        run = kernels.run.run
        while not work.chunks.is_closed:  # so that a pass over a huge volume does not outlive its loader
            status = run(self.address)
            if status == rows.DONE:
                self._grow_arena(0)
                return failures
            try:
                self._serve(status, work)
            except (Cancelled, KeyboardInterrupt):
                raise
            except BaseException as error:
                failures[self._number()], self.state[rows.DEPTH] = error, 0
        raise Cancelled

    def _number(self) -> int:
        return self._which[self.state[rows.NEXT_JOB] - 1]

    def _grow_arena(self, nbytes: int) -> None:
        if self._arena is not None:
            give_back(self._arena)
        self._arena = borrow(nbytes) if nbytes else None
        if self._arena is not None:
            self.state[rows.ARENA : rows.ARENA + 2] = address(self._arena), len(self._arena)

    def _serve(self, status: int, work: Workspace) -> None:
        state = self.state
        if status in (rows.UNCOMPILED, rows.STACK_FULL):
            self.provide(status)
        elif status == rows.ARENA_FULL:  # a dry run stops early in a large window, and the job then starts again
            self._grow_arena(int(state[rows.NEEDED]))
            state[rows.NEXT_JOB], state[rows.DEPTH] = state[rows.NEXT_JOB] - 1, 0
        elif status != rows.PAUSED:
            self._start = start = rows.STATE_WORDS + (int(state[rows.DEPTH]) - 1) * rows.ROW_WORDS
            self._row = row = state[start : start + rows.MATRIX].tolist()
            self.window = tuple(map(slice, row[rows.START : rows.STOP], row[rows.STOP : rows.OUT]))
            if status == rows.UNMEASURED:
                first = self._table[state[rows.NEXT_JOB] - 1, rows.STEP]
                self._measure(int(np.flatnonzero(self.steps[: first + 1, rows.OWN] == row[rows.NEEDS])[-1]), None, work)
            else:
                self._run_row(row, work)
                state[rows.DEPTH] -= 1

    def _run_row(self, row: list[int], work: Workspace) -> None:
        operation, step = row[rows.OPERATION], self._jobs.steps[row[rows.STEP]]
        if operation == rows.READ:
            assert step.source
            step.source.read(self, work)
            return
        out = self._array(rows.OUT, self.window)
        if operation == rows.MEASURE:
            self._measure(row[rows.STEP], out, work)
            return
        box = tuple(map(slice, row[rows.BOX_START : rows.BOX_STOP], row[rows.BOX_STOP : rows.BOX_STOP + 4]))
        if operation == rows.CAST:
            out[...] = self._array(rows.SOURCE, box)
            return
        function = step.function
        assert function
        numbers = step.numbers[row[rows.PATCH] if len(step.numbers) > 1 else 0, rows.PARAMETERS :]
        if step.kind == rows.FILTER_STEP:
            function(self._array(rows.SOURCE, box), box, out, self.window, numbers)
            return
        for tile in tiles(self.window, max(1, staging_bytes(work.tile_bytes) // max(1, function.scratch_per_voxel))):
            part = out[relative(tile, self.window)]
            function(part, tile, part, tile, numbers)

    def _measure(self, number: int, rendered: np.ndarray | None, work: Workspace) -> None:
        step = self._jobs.steps[number]
        assert step.measurement
        step.measurement.settle(step, self._jobs.input_of(number), self._row[rows.PATCH], work, rendered)

    def _array(self, field: int, window: Window) -> np.ndarray:
        start, *strides, kind = self._row[field : field + 6]
        dtype = _DTYPES.get(kind)
        if dtype is None:
            every = np.arange(len(self._jobs.table))
            dtype = next(out.dtype for which, out in self._jobs.outs if np.isin(self._number(), every[which]))
        return np.asarray(_Memory(start, size_of(window), tuple(strides), dtype, (self._jobs.outs, self._arena)))

    def as_stored(self) -> np.ndarray | None:
        row = self._row
        if row[rows.GAIN] or row[rows.OUT_TYPE] != row[rows.SOURCE_TYPE]:
            return None
        out = self._array(rows.OUT, self.window)
        return out if out.flags.c_contiguous else None

    def copy(self, pieces: list[bytes]) -> None:
        row, kind = self._row, self._row[rows.SOURCE_TYPE]
        entry = 16 * rows.CONVERT + kind if row[rows.GAIN] or kind != row[rows.OUT_TYPE] else 16 * rows.COPY + kind % 4
        self.state[self._start + rows.THEN] = _operations[entry] or _compiled(entry)
        brief = math.prod(size_of(self.window)) < _BRIEF_VOXELS
        kernels.copy.copy_pieces(self.address + 8 * self._start, b"".join(pieces) + _NO_MORE_PIECES, brief=brief)


class _Memory:
    """What NumPy makes an array of. It keeps the memory's owners alive, for an array that a traceback holds."""

    def __init__(self, start: int, shape: Shape, strides: Shape, dtype: np.dtype, owners: Any) -> None:
        self.__array_interface__ = {"data": (start, False), "shape": shape, "strides": strides, "typestr": dtype.str}
        self._owners = owners


def fill(plan: Plan, window: Window, out: np.ndarray, work: Workspace, patch: int = 0) -> None:
    """Writes a window that is not empty into an array of any strides and dtype."""
    jobs = Jobs([plan], patch, [window])
    jobs.aim(0, out[None])
    raise_first(jobs.run(work))


def fetch(plan: Plan, window: Window, work: Workspace, patch: int = 0) -> np.ndarray:
    fill(plan, window, out := np.empty(size_of(window), plan.dtype), work, patch)
    return out


def raise_first(failures: dict[int, BaseException]) -> None:
    if failures:
        raise failures.pop(min(failures))


def working_bytes(plan: Plan, size: Shape, tile_bytes: int, chunks: ChunkCache) -> int:
    """The scratch for a window of this size. One in the middle stands for all, since it has the most around it."""
    window = tuple([slice(max(n - m, 0) // 2, min((n + m) // 2, n)) for n, m in zip(plan.shape, size, strict=True)])
    return Jobs([plan], 0, [window]).scratch(tile_bytes, chunks) if math.prod(size_of(window)) else 0


def render(plan: Plan, window: Window, name: str, out: np.ndarray | None, dtype: np.dtype) -> np.ndarray:
    """Renders outside a loader, into `out` or a new array, after checking that there is memory for it."""
    size = size_of(window)
    nbytes = math.prod(size) * dtype.itemsize
    if not math.prod(size):
        return np.empty(size, dtype) if out is None else out
    # A whole read visits each unit about once, so it leaves nothing behind in the common cache.
    chunks = ChunkCache(Budget(max(nbytes // 8, 8 * MIB))) if size == plan.shape else common_cache.chunks
    work = Workspace(chunks, min(max(nbytes // 16, 2 * MIB), LARGEST_TILE))
    jobs = Jobs([plan], 0, [window])
    jobs.expect(0, dtype)
    require_memory(jobs.scratch(work.tile_bytes, chunks) + (nbytes if out is None else 0), f"Reading {name}")
    if out is None:
        out = np.empty(size, dtype)
    try:
        jobs.aim(0, out[None])
        raise_first(jobs.run(work))
    finally:
        if size == plan.shape:
            chunks.close()
    return out
