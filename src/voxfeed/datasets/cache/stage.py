"""The stage that serves samples from disk, and computes and stores those that are not there."""

import functools
import os
import threading
from collections import Counter
from typing import Any

import numpy as np

from voxfeed.datasets.cache.code import CodeState, code_state
from voxfeed.datasets.cache.corrections import CORRECTIONS, Origin, is_affected
from voxfeed.datasets.cache.fingerprint import digest_of
from voxfeed.datasets.cache.fresh import files_of, freshened
from voxfeed.datasets.cache.held_files import noted
from voxfeed.datasets.cache.lineage import Traced, Tracer, recipe
from voxfeed.datasets.cache.shelves import ENTRY, default_folder
from voxfeed.datasets.cache.stamps import dependency
from voxfeed.datasets.cache.store import MISSING, Shelf, Store
from voxfeed.datasets.cache.values import as_if_stored
from voxfeed.datasets.context import name_origin
from voxfeed.datasets.runner import Runner
from voxfeed.datasets.stage import FIXED_SEED_KEY, SeedKey, Stage
from voxfeed.datasets.stages.batched import BatchStage
from voxfeed.datasets.stages.expanding import ExpandingStage
from voxfeed.datasets.stages.user_code import UserStage
from voxfeed.errors import UsageError
from voxfeed.memory.sizes import parse_size
from voxfeed.util.once import Once
from voxfeed.util.tags import Tag
from voxfeed.volume.samples import volumes_in

# Raising this makes every stored entry miss. A row in `corrections` makes only those miss that it affects.
_RESULTS_VERSION = 1


class View:
    """The cache as one pass, or one call of `.sample`, sees it: the code is fingerprinted once, at its start."""

    def __init__(self, shelf: Shelf, code: list[CodeState]) -> None:
        self.shelf, self.code = shelf, code
        self.files = noted(stamp for state in code for stamp in state.files)
        self.tracer = Tracer(bool(code), any(state.draws for state in code))


class CacheStage(Stage):
    """`counts` holds the "hits" and "misses" of this process."""

    _tag = Tag("CacheStage")

    def __init__(self, parent: Stage, directory: Any, version: Any, max_size: Any) -> None:
        _check(parent, directory, version)
        self.parents, self.version = (parent,), version
        folder = os.path.abspath(os.path.expanduser(default_folder() if directory is None else directory))
        self._store = Store(folder, None if max_size is None else parse_size(max_size, "max_size"))
        self._coded = [stage for stage in parent.walk() if stage.user_code()]
        self._settings = digest_of((_RESULTS_VERSION, recipe(self)))
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.counts: Counter[str] = Counter()
        self._unserved: set[int] = set()  # computed along with their block, so not hits when they are asked for
        self._unaffected: set[int] = set()  # older entries that no later correction touches, by their names
        self._storing = Once(keep="nothing")  # blocks, for threads that have a view each, as those of `.sample` do
        self._lock, self._pid = threading.Lock(), os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("parents", "version", "_store", "_coded", "_settings")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh()

    def __repr__(self) -> str:
        return "cache()" if self.version is None else f"cache(version={self.version!r})"

    @functools.cached_property
    def blocks(self) -> np.ndarray | None:
        """Where the runs of samples start that `map_batch` computes together. They are stored together too."""
        has_blocks, has_parts = (any(isinstance(s, kind) for s in self.walk()) for kind in (BatchStage, ExpandingStage))
        return self.parents[0].group_starts() if has_blocks and not has_parts else None

    @functools.cached_property
    def _upstream(self) -> Stage:
        return freshened(self.parents[0], up_to=CacheStage)

    def parameters(self) -> Any:
        return (self.version,)

    def group_starts(self) -> np.ndarray | None:
        return self.parents[0].group_starts() if self.blocks is None else None

    def open_group(self, index: int, draw: SeedKey, runner: Runner) -> None:
        view = self._view(runner)
        if self.blocks is None and not view.shelf.has(view.tracer.trace(self.parents[0], index).digest):
            self._upstream.open_group(index, FIXED_SEED_KEY, runner)

    def make(self, index: int, draw: SeedKey, runner: Runner) -> Any:
        if self._pid != os.getpid():  # a thread that held the lock has not been forked
            self._start_afresh()
        view = self._view(runner)
        name = view.tracer.trace(self.parents[0], index).digest
        sample = self._load(view, index, name)
        is_hit = sample is not MISSING
        if not is_hit and self.blocks is not None and view.shelf.is_writable():
            number = int(self.blocks.searchsorted(index, side="right"))
            block = range(*self.blocks[number - 1 : number + 1].tolist())
            store = functools.partial(self._store_block, view, block, runner)
            runner.once_a_pass((id(view), block), lambda: self._storing.get((view.shelf.path, block), store))
            sample = self._load(view, index, name)
        with self._lock:
            self.counts["hits" if is_hit and index not in self._unserved else "misses"] += 1
            self._unserved.discard(index)
        if sample is MISSING:
            computed = self._save(view, index, name, view.tracer.afresh().trace(self.parents[0], index), runner)
            if (sample := self._load(view, index, name)) is MISSING:
                return as_if_stored(computed)
        return runner.own(sample)

    def _view(self, runner: Runner) -> View:
        def begin() -> View:
            # Workers keep the code as it was sent to them. All other code is used as it is now.
            states = [
                _state_of(stage, runner)
                if not isinstance(stage, UserStage)
                else runner.once_a_sending((id(stage), "code"), functools.partial(_state_of, stage, runner))
                for stage in self._coded
            ]
            self._watches = [state.watch for state in states]  # so that calls between passes are observed too
            return View(self._store.shelf(digest_of((self._settings, *[state.digest for state in states]))), states)

        return runner.once_a_pass(id(self), begin)

    def _load(self, view: View, index: int, name: str) -> Any:
        def is_right(sample: Any, header: dict[str, Any]) -> bool:
            # An entry that has no note of the files is right if none has changed since.
            unnoted = view.files.digest if view.files.newest_ns <= header["written_by_ns"] else None
            if header.get("files", unnoted) != view.files.digest:
                return False
            known = header.get("corrections", 0)
            if known >= len(CORRECTIONS) or hash(name) in self._unaffected:
                return True
            inputs = view.tracer.afresh().trace(self.parents[0], index)
            paths = [*(volume._name for volume in volumes_in(sample)), *header["depends"]]
            if is_affected(known, Origin(self.parents[0], inputs.readers, paths)):
                return False
            self._unaffected.add(hash(name))
            return True

        return view.shelf.load(name, is_right)

    def _store_block(self, view: View, block: range, runner: Runner) -> None:
        with runner.apart() as upstream:
            inputs = view.tracer.afresh().trace(self.parents[0], *block)
            for index in block:
                if self._load(view, index, name := view.tracer.trace(self.parents[0], index).digest) is MISSING:
                    self._unserved.add(index)
                    self._save(view, index, name, inputs, upstream)

    def _save(self, view: View, index: int, name: str, inputs: Traced, runner: Runner) -> Any:
        sample = self._upstream.make(index, FIXED_SEED_KEY, runner)
        if any(state.weights_changed() for state in view.code):
            self._store.warn_once(
                "weights", "stores nothing while weights change during a pass. Freeze the model, and call .eval()."
            )
            return sample
        # A header may point to further files, which only opening it shows.
        further = {file.path for file in inputs.files + files_of(sample) if not file.path.endswith(ENTRY)}
        depends = set(map(dependency, further - inputs.covered))
        notes = {"about": self._about, "corrections": len(CORRECTIONS), "files": view.files.digest}
        try:
            view.shelf.save(name, sample, sorted(depends), notes, runner)
        except UsageError as error:
            name_origin(error, f"in {self!r}, on item {index}")
            raise
        return sample

    @functools.cached_property
    def _about(self) -> str:
        steps = [repr(stage) for stage in reversed(self.walk())]
        return ".".join(steps if len(steps) < 4 else [steps[0], ".", *steps[-2:]])[:300]


def last_caches(stage: Stage) -> list[CacheStage]:
    """The last on each branch."""

    def found(stage: Stage) -> list[CacheStage]:
        return (
            [stage] if isinstance(stage, CacheStage) else [each for parent in stage.parents for each in found(parent)]
        )

    if not (caches := list(dict.fromkeys(found(stage)))):
        raise UsageError("fill_cache needs a dataset with a cache. Call .cache(...) first.")
    return caches


def _state_of(stage: Stage, runner: Runner) -> CodeState:
    options = {"in_eval_mode": isinstance(stage, BatchStage), "is_source": not stage.parents}
    state = runner.in_caller("fingerprinting", lambda: code_state(stage.user_code(), **options))
    return state._replace(draws=state.draws or stage.takes_rng)


def _unversioned(stage: Stage) -> list[Stage]:
    """The stages with the user's code that no earlier cache answers for."""
    if isinstance(stage, CacheStage):
        return []
    return [stage] * stage.runs_user_code + [each for parent in stage.parents for each in _unversioned(parent)]


def _check(parent: Stage, directory: Any, version: Any) -> None:
    if random := [stage for stage in parent.walk() if stage.is_random]:
        raise UsageError(
            f"A cache behind {random[-1]!r} would repeat one random draw in every epoch. Put .cache before it."
        )
    if version is None and (code := _unversioned(parent)):
        raise UsageError(
            f'A cache behind your own code, {code[0]!r}, needs a version, as in .cache(version="1"). Change it '
            "whenever that code would give other results."
        )
    if not isinstance(version, str | int | float | tuple | None):
        raise UsageError(f'cache: version={version!r} must be a text or a number, such as "1".')
    if directory is not None and (not isinstance(directory, str | os.PathLike) or "://" in str(directory)):
        raise UsageError(f"cache: {directory!r} is not a folder. Give the path of a local or mounted one.")
