"""Finds what holds a loader's trainer up, and says what to change."""

from voxfeed.loading.engine import BATCHES
from voxfeed.loading.runner import READING
from voxfeed.loading.runtime import Runtime
from voxfeed.memory.limits import usable_cores

_NEGLIGIBLE = 0.1  # of the trainer's time


def bottleneck_of(runtime: Runtime, steps: dict[str, float]) -> tuple[str | None, str]:
    """A step, "trainer", "starting epochs", "memory" or "handing over", and one sentence of advice."""
    tally = runtime.tally
    if not tally.batches:
        return None, "No batch has been delivered yet, so there is nothing to advise."
    # The very first batch pays once for starting workers and compiling, so it counts only while it is the only one.
    waited = tally.waited - (tally.first_wait if tally.batches > 1 else 0)
    share = waited / max(waited + tally.away, 1e-9)
    if share < _NEGLIGIBLE:
        return "trainer", (
            f"The trainer is the bottleneck: after the first batch it waited only {share:.0%} of the time, so speed "
            "up the training step and leave the loader as it is."
        )
    opening = f"The trainer waited {share:.0%} of the time"
    delays = {step: seconds / _lanes_for(step, runtime) for step, seconds in steps.items()}
    if sum(delays.values()) >= waited / 2:
        step = max(delays, key=delays.__getitem__)
        return step, f"{opening}, and the bottleneck is {step}: {_remedy(step, runtime)}."
    restarts = (
        runtime.executor is not None and runtime.executor.place == "processes" and not runtime.config.persistent_workers
    )
    if restarts and tally.restart_waits > waited / 2:
        return "starting epochs", f"{opening}, mostly while workers started for an epoch: set persistent_workers=True."
    if _is_short_of_memory(runtime):
        return "memory", f"{opening}, and the bottleneck is memory, which lets little be done ahead: raise memory=."
    return (
        "handing over",
        f"{opening}, though every step is quick, so handing batches over is what costs: raise batch_size.",
    )


def _lanes_for(step: str, runtime: Runtime) -> int:
    """How many calls of a step can run at once."""
    is_hosted = (
        step.startswith(("Dataset(", "map(")) and runtime.executor is not None and runtime.executor.place != "caller"
    )
    return max(1, runtime.config.num_workers) if is_hosted or step == READING else 1


def _is_short_of_memory(runtime: Runtime) -> bool:
    """A cache that has filled the budget is no sign of it; spills, and work that takes half of the budget, are."""
    tally, executor = runtime.tally, runtime.executor
    calls = executor is not None and 2 * tally.largest_call > runtime.config.memory
    return bool(tally.chunks["spills"]) or calls or 2 * tally.peak_by_use.get(BATCHES, 0) > runtime.config.memory


def _remedy(step: str, runtime: Runtime) -> str:
    if step == "batch_transform":
        return "it runs in the trainer's thread, so make it cheaper, or move it to a GPU with device="
    if step.startswith("map_batch("):
        return "put .cache(version=...) after it so that it runs once, or give it a GPU and a larger batch_size"
    if (
        step != READING
        and runtime.config.num_workers
        and runtime.executor is not None
        and runtime.executor.place == "caller"
    ):
        return "it cannot be sent to workers, so make CUDA state, locks and open files on first use, not ahead"
    remedies = []
    if _is_short_of_memory(runtime):
        remedies.append("raise memory= or lower mix=" if runtime.tally.chunks["spills"] else "raise memory=")
    if step != READING and runtime.config.workers == "threads":
        remedies.append('use workers="processes"')
    if runtime.config.num_workers < usable_cores():
        remedies.append(f"raise num_workers from {runtime.config.num_workers} to {usable_cores()}")
    if step == READING:
        remedies.append("raise num_workers if storage is remote, or put .cache() before the first random step")
    else:
        remedies.append("make it faster, or keep its results with .cache(version=...)")
    return ", or ".join(remedies)
