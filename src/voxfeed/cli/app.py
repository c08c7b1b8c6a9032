"""The commands and their options. Each imports its work when it is run, so that --help is quick."""

from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperGroup

from voxfeed.cli.terminal import Exit, reporting, say
from voxfeed.datasets.wording import printable


class _Commands(TyperGroup):
    def invoke(self, context: Any) -> Any:
        """Older releases of Typer echo a refused argument to the terminal as it came."""
        try:
            return super().invoke(context)
        except Exception as error:
            if isinstance(message := vars(error).get("message"), str):
                vars(error)["message"] = printable(message)
            raise


app = typer.Typer(
    cls=_Commands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_OPENING = "How to open the data, as in vf.open"
Json = Annotated[bool, Option("--json", help="Print JSON, for a script.")]
Series = Annotated[str | None, Option(help="One of several series.", rich_help_panel=_OPENING)]
Key = Annotated[str | None, Option(help="One of several arrays in a file.", rich_help_panel=_OPENING)]
Level = Annotated[int, Option(min=0, help="A level of a pyramid.", rich_help_panel=_OPENING)]
Axes = Annotated[str | None, Option(help="The stored axes, such as CYX or XYZ.", rich_help_panel=_OPENING)]
Uneven = Annotated[bool, Option("--allow-uneven", help="Accept missing or uneven slices.", rich_help_panel=_OPENING)]


def _opening(series: str | None, key: str | None, level: int, axes: str | None, uneven: bool) -> dict[str, Any]:
    """The arguments of vf.open that differ from their defaults."""
    picks = {
        name: int(text) if text.isascii() and text.isdigit() and len(text) < 10 else text
        for name, text in (("series", series), ("key", key))
        if text
    }
    return picks | {
        name: value for name, value in (("level", level), ("axes", axes), ("allow_uneven", uneven)) if value
    }


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"voxfeed {version('voxfeed')}")
        raise typer.Exit


@app.callback()
def _voxfeed(
    _: Annotated[bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")] = False,
) -> None:
    """Feed PyTorch from images and volumes, inside a memory budget."""


@app.command()
def demo(
    image: Annotated[str | None, Option(help="Your own image or volume, in place of the phantom.")] = None,
    label: Annotated[str | None, Option(help="Its label map.")] = None,
    seconds: Annotated[float, Option(min=0, max=86400, help="How long to train.")] = 15,
    memory: Annotated[str | None, Option(help="The loader's budget. By default 64MiB, or what --image needs.")] = None,
    out: Annotated[str, Option(help="Where to save the picture of patches.")] = "voxfeed-demo.png",
    seed: Annotated[int, Option(min=0, max=2**32)] = 0,
    as_json: Json = False,
    series: Series = None,
    key: Key = None,
    level: Level = 0,
    axes: Axes = None,
    allow_uneven: Uneven = False,
) -> None:
    """Train a tiny network on a volume larger than the memory budget."""
    with reporting(as_json):
        from voxfeed.cli.demo import run

        run(image, label, _opening(series, key, level, axes, allow_uneven), seconds, memory, out, seed, as_json)


@app.command()
def inspect(
    paths: Annotated[
        list[str],
        Argument(metavar="PATH_OR_PATTERN", help="A file, a folder, a glob, or a pattern like 'scans/{id}/*.dcm'."),
    ],
    label: Annotated[
        str | None, Option(help="The label maps: a file, a folder, or a pattern with those fields.")
    ] = None,
    html: Annotated[str | None, Option(help="Write a page with slices and histograms to this file.")] = None,
    previews: Annotated[int, Option(min=0, help="The most images drawn in the page.")] = 24,
    each: Annotated[bool, Option("--each", help="Take files one by one, not as slices or channels.")] = False,
    check: Annotated[
        bool | None,
        Option("--check/--no-check", help="Read every voxel, to find damage. By default up to 1 GiB in all."),
    ] = None,
    as_json: Json = False,
    series: Series = None,
    key: Key = None,
    level: Level = 0,
    axes: Axes = None,
    allow_uneven: Uneven = False,
) -> None:
    """Say what is in a file or a set of files, what is odd or broken, and how to load it."""
    with reporting(as_json):
        from voxfeed.cli.inspection import run

        if not run(
            paths, label, _opening(series, key, level, axes, allow_uneven), each, check, html, previews, as_json
        ):
            raise typer.Exit(int(Exit.BAD_DATA))


@app.command()
def convert(
    source: Annotated[str, Argument(metavar="SRC", help="Anything that vf.open reads.")],
    target: Annotated[str, Argument(metavar="DST", help="Ends in .nii, .nii.gz, .tif, .zarr, .npy or .png.")],
    force: Annotated[bool, Option("--force", "-f", help="Replace DST if it exists.")] = False,
    label_map: Annotated[bool, Option("--label-map", help="Mark the result as labels.")] = False,
    as_json: Json = False,
    series: Series = None,
    key: Key = None,
    level: Level = 0,
    axes: Axes = None,
    allow_uneven: Uneven = False,
) -> None:
    """Convert a volume to another format, in bounded memory."""
    with reporting(as_json):
        from voxfeed.cli.convert import run

        run(source, target, _opening(series, key, level, axes, allow_uneven) | {"label_map": label_map}, force, as_json)


@app.command()
def doctor(
    target: Annotated[
        str, Argument(metavar="SCRIPT.py:DATASET", help="A dataset, a loader, or a function that returns one.")
    ],
    samples: Annotated[int, Option(min=1, help="The most samples to take.")] = 64,
    seconds: Annotated[float, Option(min=0, help="Stop taking samples after this long.")] = 30,
    as_json: Json = False,
) -> None:
    """Sample a torch Dataset, and report what will go wrong in training, each with its fix."""
    with reporting(as_json):
        from voxfeed.cli.doctor import run

        if not run(target, samples, seconds, as_json):
            raise typer.Exit(int(Exit.BAD_DATA))


@app.command()
def cache(
    words: Annotated[
        list[str] | None,
        Argument(metavar="[show|clear] [FOLDER]...", help="FOLDER is a directory that was given to Dataset.cache."),
    ] = None,
    clear: Annotated[bool, Option("--clear", help="The same as the word clear.")] = False,
    as_json: Json = False,
) -> None:
    """Show or clear what voxfeed keeps on disk."""
    with reporting(as_json):
        from voxfeed.cli.cache import run

        action, *folders = words if words and words[0] in ("show", "clear") else ["show", *(words or [])]
        run(folders, clear or action == "clear", as_json)
