"""A loader's account of its time and memory."""

from typing import Any

from voxfeed.loading.plant import Plant


class Report(dict[str, Any]):
    """Plain data for loggers."""


def report_of(plant: Plant) -> Report:
    if plant.engine is not None:
        plant.engine.note_peak()
    tally, host = plant.tally, plant.host
    return Report(
        batches=tally.batches,
        samples=tally.samples,
        waited_seconds=tally.waited,
        step_seconds=dict(tally.seconds),
        budget_bytes=plant.limit,
        peak_bytes=tally.peak,
        peak_bytes_by_use={use: nbytes for use, nbytes in tally.peak_by_use.items() if nbytes},
        overshoot_bytes=max(0, tally.peak - plant.limit, tally.largest_call - plant.limit),
        chunk_hits=tally.chunks["hits"],
        chunk_decodes=tally.chunks["decodes"],
        spills=tally.chunks["spills"],
        spilled_bytes=tally.chunks["spilled bytes"],
        cut_volumes=tally.cut_volumes,
        skips=tally.skips,
        skipped={str(index): reason for index, reason in tally.skipped.items()},
        code_runs_in=host.place if host else None,
        code_runs_there_because=host.reason if host else "",
        workers_replaced=host.workers_replaced if host else 0,
    )
