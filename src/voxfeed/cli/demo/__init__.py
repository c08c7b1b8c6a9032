"""voxfeed demo: from a file larger than the budget to a falling loss and a picture."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import voxfeed as vf
from voxfeed.cli import terminal
from voxfeed.cli.demo.phantom import write_phantom
from voxfeed.errors import UsageError
from voxfeed.memory.sizes import MIB, format_size, parse_size
from voxfeed.memory.spill import scratch_folder
from voxfeed.volume.grids import common_grid

_BUDGET = 64 * MIB


def run(
    image: str | None,
    label: str | None,
    options: dict[str, Any],
    seconds: float,
    memory: str | None,
    out: str,
    seed: int,
    as_json: bool,
) -> None:
    if image is None and (label is not None or options):
        raise UsageError("--label and the options for opening go with --image. Give your image too.")
    if not out.lower().endswith(".png"):
        raise UsageError(f"--out {out} must end in .png.")
    budget = None if memory is None else parse_size(memory, "--memory")
    picture = Path(out).expanduser()
    with terminal.writing(out):  # found out now, rather than after training
        picture.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=picture.parent).close()
    say = functools.partial(terminal.say, stderr=as_json)

    with contextlib.ExitStack() as cleanup:
        if image is None:
            budget = budget or _BUDGET
            with terminal.writing(f"The phantom in {scratch_folder()} (VOXFEED_SCRATCH picks another folder)"):
                folder = cleanup.enter_context(
                    tempfile.TemporaryDirectory(prefix="voxfeed-demo-", dir=scratch_folder())
                )
                say(f"Writing a phantom of balls and rods to {folder}, which is removed afterwards.")
                image, label = write_phantom(folder, budget, seed)
        sample = {"image": vf.open(image, **options)}
        if label is not None:
            sample["label"] = vf.open(label, label_map=True)
            common_grid(sample, "The demo")
        # A compressed file is decoded a unit at a time, and a .nii.gz is one unit.
        budget = budget or _BUDGET + sum(s.decode_bytes for v in sample.values() for s in v._plan.sources())
        nbytes = sum(volume.nbytes for volume in sample.values())
        for key, volume in sample.items():
            say(f"  {key}: {volume.shape} {volume.dtype}, {format_size(volume.nbytes)}")
        say(f"  That is {nbytes / budget:.2g} times the loader's budget of {format_size(budget)}.")
        if label is None:
            say("  There is no --label, so the network learns to mark the bright voxels.")

        from voxfeed.cli.demo.training import train  # imports torch

        result, drawn = train(sample, budget, seconds, seed, say)
    with terminal.writing(out):
        drawn.save(picture, "PNG")
    result |= {"data_bytes": nbytes, "budget_bytes": budget, "picture": os.path.abspath(picture)}
    if as_json:
        terminal.print_json(result)
    else:
        _summarise(result, say)


def _summarise(result: dict[str, Any], say: Callable[..., None]) -> None:
    first, last = result["losses"][0], result["losses"][-1]
    trend = "fell" if last < first else "went"
    say()
    say(f"The loss {trend} from {first:.3f} to {last:.3f} in {result['steps']} steps.", "bold")
    say(f"Training waited for the loader {result['waiting_share']:.0%} of the time.")
    terminal.heading("Peak memory (resident, measured on this process)")
    budget, loader = result["budget_bytes"], result["loader_bytes"]
    verdict = "within" if loader <= budget else "above"
    terminal.table(
        (name, f"{nbytes / MIB:7.1f} MiB", note)
        for name, nbytes, note in [
            ("libraries", result["libraries_bytes"], "Python, torch and Numba, before any data"),
            ("loader", loader, f"{verdict} its budget of {format_size(budget)}; run alone"),
            ("network", result["network_bytes"], "what training added to those two"),
            ("whole process", result["peak_bytes"], f"for {format_size(result['data_bytes'])} of data"),
        ]
    )
    say(f"  By its own count, the loader held at most {format_size(result['loader_counted_bytes'])}, in training too.")
    if loader > budget:
        say("  The measured figure includes the batch in hand and the format's libraries, which the budget leaves out.")
    say()
    say(f"Patches, with their labels and the network's prediction: {result['picture']}")
