"""Steps on boxes and points."""

from dataclasses import dataclass, field
from typing import Any

from voxfeed.transforms.base import Fields, Transform, is_number, per_axis
from voxfeed.util.tags import Tag
from voxfeed.volume.annotations import Annotations
from voxfeed.volume.heatmaps import heatmap
from voxfeed.volume.points import Points
from voxfeed.volume.volume import Volume


@dataclass(frozen=True, repr=False)
class Heatmap(Transform):
    """Adds the target `into` on the grid of the field `like`: the largest of a Gaussian of peak 1 at each of `points`.

    sigma: in voxels; one number, or one for each axis in the order of the shape without C.
    classes: the label of each channel. By default the sorted labels of the points' dataset, or one channel if they have
    no column "label".
    """

    points: Any
    like: Any
    sigma: Any
    into: Any
    classes: Any = field(default=None, kw_only=True)
    _tag = Tag("Heatmap", "points", "like", "sigma", "into")

    def _check(self) -> None:
        for name in ("points", "like", "into"):
            if not isinstance(getattr(self, name), str | int):
                object.__setattr__(self, name, ...)  # an array would fill the message
                self._refuse('it takes the names of fields, as in Heatmap("points", "image", 2, "heat")(sample)')
        if not all(is_number(s) and s > 0 for s in (self.sigma if isinstance(self.sigma, tuple) else (self.sigma,))):
            self._refuse("sigma must be voxels above 0, as in sigma=2 or sigma=(1, 3, 3)")
        if self.classes is not None and not self._are_labels(self.classes):
            self._refuse('classes must be a list of the label of each channel, as in classes=["cell", "debris"]')
        object.__setattr__(self, "_seen", {})

    def __post_init__(self) -> None:
        if isinstance(self.classes, range):  # which elsewhere stands for its two ends
            object.__setattr__(self, "classes", tuple(self.classes))
        super().__post_init__()

    @staticmethod
    def _are_labels(classes: Any) -> bool:
        is_plain = isinstance(classes, tuple) and all(isinstance(label, str | int | float) for label in classes)
        return is_plain and 0 < len(classes) == len(set(classes))

    def _takes_blocks(self, sample: Fields) -> bool:
        return False

    def _changes(self, chosen: Fields, sample: Fields, rng: Any) -> Fields:
        self._refuse("it takes a sample with points and their image")

    def _after(self, sample: Fields, rng: Any) -> Fields:
        for name, key, kind in ("points", self.points, Points), ("like", self.like, Volume):
            if not isinstance(sample.get(key), kind):
                suitable = [other for other, value in sample.items() if isinstance(value, kind)]
                self._refuse(f"{name}={key!r} must name a field of vf.{kind.__name__}, and the sample's are {suitable}")
        points, like = sample[self.points], sample[self.like]
        if len(points._coordinates) and points._axes != like.ndim - 1:
            self._refuse(f"the points are {points._axes}D, but {like} is {like.ndim - 1}D")
        if len(points._coordinates) and (size := points._frame or points._size) not in (None, like.shape[1:]):
            self._refuse(f"the points count the voxels of an image of size {size}, and not those of {like}")
        sigmas = [sigma or 1 for sigma in per_axis(self.sigma, like, self, "sigma")]
        return sample | {self.into: heatmap(points, like, sigmas, self._labels(points))}

    def _labels(self, points: Points) -> tuple[Any, ...] | None:
        column = points._class_column
        if len(points._coordinates) and column not in points._columns and (self.classes or points._classes):
            self._refuse(f"the channel of a point is its column {column!r}, but these have {list(points._columns)}")
        if self.classes is not None:
            if len(points._coordinates) and not set(self.classes) & set(points._classes):
                self._refuse(f"the points' column {column!r} holds none of the classes, but {points._classes[:20]}")
            return self.classes
        if points._classes and not self._are_labels(points._classes):
            self._refuse(f"the labels {list(points._classes)[:20]} are not all numbers or text. Give classes=")
        labels = tuple(sorted(points._classes, key=lambda label: (isinstance(label, str), label))) or None
        if (first := vars(self)["_seen"].setdefault("labels", labels)) != labels:
            self._warn(
                f"its channels stood for the labels {first} in one sample, and stand for {labels} in another. "
                "List them all with classes="
            )
        return labels


@dataclass(frozen=True, repr=False)
class MinVisibility(Transform):
    """Makes a patch drop the boxes of which it shows less than this share, also after later steps."""

    share: float
    _tag = Tag("MinVisibility", "share")

    def _check(self) -> None:
        if not is_number(self.share) or not 0 <= self.share <= 1:
            self._refuse("min_visibility= is a share of a box from 0 to 1, as in min_visibility=0.5")

    def _changes(self, chosen: Fields, sample: Fields, rng: Any) -> Fields:
        return {k: v._but(_min_visibility=self.share) for k, v in chosen.items() if isinstance(v, Annotations)}
