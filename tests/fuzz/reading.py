"""The child process: opens and reads each path that it is sent, and answers with what happened."""

import faulthandler
import json
import math
import re
import resource
import signal
import sys
import traceback
import warnings
from pathlib import Path

import numpy as np

import voxfeed as vf
from voxfeed.memory.sizes import GIB, MIB

MOST_GROWTH = 128 * MIB
_MOST_READ = 16 * MIB
# In these samples' formats a few bytes can be a valid, vast, blank image. The budget counts what a header declares.
_CAN_BE_VAST = re.compile("zarr|n5|b2nd|czi|h5|webp|fax|jpeg2000|plio|hcompress")


def read(path, options):
    volume = vf.open(path, **options)
    assert all(0 < step < math.inf for step in volume.spacing), f"the spacing is {volume.spacing}"
    assert volume.affine is None or np.isfinite(volume.affine).all(), f"the affine is {volume.affine}"
    assert min(volume.shape) > 0, f"the shape is {volume.shape}"
    header = volume._plan.sources()[0].reader.header
    if _CAN_BE_VAST.search(Path(path).name) and header.scratch > _MOST_READ:
        return
    window = tuple(slice(n // 3, min(n, n // 3 + 7)) for n in volume.shape)
    part = volume[window]
    if volume.nbytes <= _MOST_READ:
        del volume  # and with it what it decoded
        whole = vf.open(path, **options).read()
        assert np.array_equal(part, whole[window], equal_nan=True), "a window differs from that part of the whole"


def outcome(path, options):
    try:
        read(path, options)
    except vf.VoxfeedError as error:
        if isinstance(error.__cause__, MemoryError):
            return "allocation", traceback.format_exc()
        return ("refused", str(error)) if str(Path(path).parent) in str(error) else ("unnamed", str(error))
    except Exception:
        return "exception", traceback.format_exc()
    return "read", ""


def _memory(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def main():
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGTERM, all_threads=False, chain=True)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (4 * GIB, 4 * GIB))
    warnings.simplefilter("ignore")
    for line in sys.stdin:
        path, options, trusted = json.loads(line)
        most = max(_memory("VmHWM"), _memory("VmRSS") + MOST_GROWTH)
        kind, detail = outcome(path, options)
        if not trusted and (peak := _memory("VmHWM")) > most:
            kind, detail = "allocation", f"RSS rose to {peak // MIB} MiB, then: {kind} {detail}"
        print(json.dumps([kind, detail]), flush=True)


if __name__ == "__main__":
    main()
