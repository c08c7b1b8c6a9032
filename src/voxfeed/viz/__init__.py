"""Pictures of volumes, samples and batches. Pillow is imported only when one is drawn."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from PIL.Image import Image


def show(
    data: Any,
    *,
    label: Any = None,
    boxes: Any = None,
    points: Any = None,
    axis: str | None = None,
    index: Any = None,
    channel: int | None = None,
    window: tuple[float, float] | None = None,
    spacing: Any = None,
    batched: bool | None = None,
    limit: int = 16,
    size: int = 256,
) -> "Image":
    """Slices of a Volume, a sample or a batch, as a Pillow image: a notebook displays it, and it has `.save(path)`.

    label, boxes, points: what to draw on top: a field's name or the thing itself. By default what looks the part.
    axis: "z", "y", "x" or several, as in "zy". By default all three for one volume, and "z" for a batch.
    index: one slice or several. By default the middle one; where labels are in memory, the most labelled one.
    channel: by default RGB is drawn in colour, and otherwise the first four channels each in a panel.
    window: the values drawn as black and white. By default the 0.5th and 99.5th percentiles of each slice.
    spacing: for arrays, which have none of their own.
    batched: whether a first axis counts samples. By default this follows from the shapes and the other fields.
    limit: the most samples drawn. size: the longer side of a panel, in pixels.
    """
    from voxfeed.viz.scenes import scenes_of
    from voxfeed.viz.sheet import sheet
    from voxfeed.viz.views import View, panels_of

    view = View(axis, index, channel, window, size)
    scenes = scenes_of(data, label, boxes, spacing, batched, limit, points)
    return sheet([panels_of(scene, view, alone=len(scenes) == 1) for scene in scenes], size)
