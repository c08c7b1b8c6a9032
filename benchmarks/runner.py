"""Runs sides, each in a fresh process under the memory meter."""

import compileall
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from statistics import median

import voxfeed
from benchmarks.meter import Usage, watch
from benchmarks.results import Failure, Result
from benchmarks.workload import Workload, is_ours

TIMEOUT = 600


def compile_voxfeed() -> None:
    """pip compiles the peers as it installs them, but not an editable install."""
    compileall.compile_dir(Path(voxfeed.__file__).parent, quiet=2)


def run_workload(
    workload: Workload, sides: Sequence[str], seconds: float, repeat: int, cold: bool
) -> dict[str, list[Result | Failure]]:
    """Rounds are interleaved, so that a machine's drift falls on every side alike."""
    if not cold:
        workload.data.fill_page_cache()
    timing = ["--cold", "--one-epoch"] if cold else ["--seconds", str(seconds)]
    runs: dict[str, list[Result | Failure]] = {side: [] for side in sides}
    # Beside the data rather than in /tmp, which may be memory.
    with tempfile.TemporaryDirectory(dir=workload.data.folder().parent, prefix="run-") as scratch:
        for side in filter(is_ours, sides):
            print(f"{workload.name}: {side}, untimed", file=sys.stderr)
            outcome = _run_side([workload.name, side, "--one-epoch"], Path(scratch, side))
            if isinstance(outcome, Failure):
                runs[side].append(outcome)
        for number in range(repeat):
            for side in sides:
                if not any(isinstance(run, Failure) for run in runs[side]):
                    print(f"{workload.name}: {side}", file=sys.stderr)
                    home = Path(scratch, side if side in workload.warm_cache else f"{side}-{number}")
                    runs[side].append(_run_side([workload.name, side, *timing], home))
    return runs


def _run_side(arguments: list[str], home: Path) -> Result | Failure:
    home.mkdir(exist_ok=True)
    output = home / "result.json"
    command = [sys.executable, "-m", "benchmarks.side", *arguments, "--json", str(output)]
    samples = run_metered(command, {"VOXFEED_CACHE": str(home / "cache")})
    if isinstance(samples, Failure):
        return samples
    return Result(**json.loads(output.read_text()) | memory_figures(samples, _bare_torch()))


def run_metered(command: list[str], environment: dict[str, str], timeout: float = TIMEOUT) -> list[Usage] | Failure:
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            command,
            cwd=Path(__file__).parents[1],
            env=os.environ | environment,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            samples = watch(process, timeout)
        except TimeoutError as error:
            return Failure(str(error))
        finally:
            with suppress(ProcessLookupError):  # workers left behind would slow the next side
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if process.returncode == 0:
            return samples
        log.seek(0)
        lines = log.read().strip().splitlines()
    print(*lines[-30:], sep="\n", file=sys.stderr)
    return Failure(" ".join([f"exit status {process.returncode}.", *lines[-1:]]))


def memory_figures(samples: list[Usage], baseline: Usage) -> dict[str, float]:
    rss = [sample.rss for sample in samples]
    fifth = max(len(rss) // 5, 1)
    return {
        "peak": max(sample.held for sample in samples) - baseline.held,
        "peak_rss": max(rss) - baseline.rss,
        # The first fifth holds the start-up. Medians keep the shutdown out of the last.
        "rss_growth": median(rss[-fifth:]) - median(rss[: 2 * fifth][-fifth:]),
    }


@cache
def _bare_torch() -> Usage:
    samples = run_metered([sys.executable, "-c", "import os, time, torch; time.sleep(0.5); os._exit(0)"], {})
    if isinstance(samples, Failure):
        raise RuntimeError(f"importing torch failed: {samples.reason}")
    return Usage(max(sample.held for sample in samples), max(sample.rss for sample in samples))
