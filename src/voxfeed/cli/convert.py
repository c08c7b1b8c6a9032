"""voxfeed convert: any readable volume to any writable format."""

import os
from typing import Any

import voxfeed as vf
from voxfeed.cli import terminal
from voxfeed.cli.inspection.facts import bytes_on_disk
from voxfeed.errors import WriteError
from voxfeed.memory.sizes import format_size


def run(source: str, target: str, options: dict[str, Any], force: bool, as_json: bool) -> None:
    volume = vf.open(source, **options)
    path = os.path.abspath(os.path.expanduser(target))
    if os.path.lexists(path) and not force:
        raise WriteError(f"{target}: exists already. Add --force to replace it.")
    with terminal.console(stderr=True).status(f"Writing {format_size(volume.nbytes)}"):
        volume.save(target)
    written = vf.open(path)
    nbytes = bytes_on_disk(path, written)
    if as_json:
        facts = {"shape": written.shape, "dtype": str(written.dtype), "spacing": written.spacing}
        terminal.print_json({"path": path, **facts, "disk_bytes": nbytes})
    else:
        terminal.say(f"Wrote {target}: {written.shape} {written.dtype}, {format_size(nbytes)} on disk.")
    if written.affine is None and (volume.affine is not None or set(written.spacing) == {1} != set(volume.spacing)):
        terminal.say(
            "Warning: this format keeps no spacing or position. NIfTI, TIFF and Zarr do.", "yellow", stderr=True
        )
