"""The report as one self-contained HTML page, without scripts."""

import base64
import html
import io
import math
import os
from typing import NamedTuple

import numpy as np

from voxfeed.cli.inspection.items import Item
from voxfeed.cli.inspection.printing import cause_of, some
from voxfeed.cli.inspection.report import Report, headline, odd_ones, overview, shape_text, spacing_text
from voxfeed.cli.inspection.sampling import Histogram, histogram, sample_values
from voxfeed.cli.inspection.style import STYLE
from voxfeed.datasets.wording import printable
from voxfeed.errors import MemoryBudgetError, ReadError
from voxfeed.memory.sizes import MIB, format_size
from voxfeed.util.progress import with_progress
from voxfeed.util.windows import tiles, whole
from voxfeed.viz.scenes import Scene
from voxfeed.viz.views import Panel, View, colour_of, panels_of
from voxfeed.volume.volume import Volume

_MOST_ROWS = 2000
_MOST_LABELS = 12
_PANEL = 300
_MOST_SEARCHED = 256 * MIB
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


class Preview(NamedTuple):
    panels: list[Panel]
    histogram: Histogram
    label_shares: dict[float, float]


def draw_previews(items: list[Item], most: int) -> dict[str, Preview]:
    """One of each kind of odd one, and others spread over the set. One that cannot be read becomes a failure."""
    good = [item for item in items if not item.error]
    names = list(dict.fromkeys(entry["names"][0] for entry in odd_ones(good)))[: most // 2]
    rest = [item.name for item in good if item.name not in names]
    count = min(len(rest), most - len(names))
    chosen = {*names, *(rest[at * len(rest) // count] for at in range(count))}
    previews = {}
    for item in with_progress([item for item in good if item.name in chosen], len(chosen), "Drawing"):
        try:
            assert item.volume is not None
            previews[item.name] = _preview(item.volume, item.label)
        except (ReadError, MemoryBudgetError) as error:
            item.error = str(error)
    return previews


def _preview(image: Volume, label: Volume | None) -> Preview:
    scene = Scene("", {"": image}, {} if label is None else {"": label})
    panels = panels_of(scene, View(size=_PANEL), alone=image.shape[0] == 1 or image.dtype == np.uint8)
    if label is not None and (index := _labelled_elsewhere(label)) is not None:
        panels.append(panels_of(scene, View(index=index, size=_PANEL), alone=True)[0])
    shares = {}
    if label is not None and label.shape[0] == 1:
        values, counts = np.unique(np.nan_to_num(sample_values(label)), return_counts=True)
        shares = dict(zip(values.tolist(), (counts / counts.sum()).tolist(), strict=True))
    return Preview(panels, histogram(image), shares)


def _labelled_elsewhere(label: Volume) -> int | None:
    """The most labelled slice, if the middle one has no label."""
    if label.ndim == 3 or label.nbytes > _MOST_SEARCHED or label[:, label.shape[1] // 2].any():
        return None
    counts = np.zeros(label.shape[1], np.int64)
    for tile in tiles(whole(label.shape), MIB, label._plan.grain):
        counts[tile[1]] += np.count_nonzero(label[tile], axis=(0, 2, 3))
    return int(counts.argmax()) if counts.any() else None


def _safe(text: object) -> str:
    return html.escape(printable(str(text)))


def _lines(text: str) -> str:
    return "\n".join(map(_safe, text.split("\n")))


def _facts(rows: list[tuple[str, str]]) -> str:
    return "<dl>" + "".join(f"<dt>{_safe(name)}</dt><dd>{_safe(value)}</dd>" for name, value in rows) + "</dl>"


def _section(title: str, body: str) -> str:
    return f"<section><h2>{title}</h2>{body}</section>" if body else ""


def _list(kind: str, entries: list[str]) -> str:
    more = [f"and {len(entries) - _MOST_ROWS:,} more"] * (len(entries) > _MOST_ROWS)
    return "".join(f'<p class="remark {kind}">{entry}</p>' for entry in entries[:_MOST_ROWS] + more)


def page(report: Report, previews: dict[str, Preview]) -> str:
    images = report["images"]
    failed = [f"<b>{_safe(entry['name'])}</b>: {_lines(cause_of(entry))}" for entry in report["failed"]]
    odd = [
        f"<b>{_safe(entry['text'])}</b>, where most have {_safe(entry['usual'])}: {_safe(some(entry['names'], 20))}"
        for entry in report["odd"]
    ]
    cards = [_card(image, previews[image["name"]]) for image in images if image["name"] in previews]
    shown = "" if len(cards) == len(images) else f" <small>{len(cards):,} of {len(images):,}</small>"
    sections = [
        f"<header><h1>{_safe(report['target'])}</h1><p>{headline(report)}</p></header>",
        f'<div class="box">{_facts(overview(report))}</div>' * bool(images),
        _section("Failed", _list("bad", failed)),
        _section("Odd ones out", _list("odd", odd)),
        _section("Shapes", _shapes(report["shapes"]) if len(report["shapes"]) > 1 else ""),
        _section("Notes", _list("", [_lines(note) for note in report["notes"]])),
        _section("To load it", report["python"] and f'<pre class="box">{_lines(report["python"])}</pre>'),
        _section(f"Middle slices and histograms{shown}", "".join(cards)),
        _section("All images", _table(images) if len(images) > 1 else ""),
    ]
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>voxfeed inspect: {_safe(report['target'])}</title><style>{STYLE}</style></head>"
        f"<body><main>{''.join(sections)}</main></body></html>\n"
    )


def _shapes(shapes: list[Report]) -> str:
    rows = "".join(
        f"<dt>{shape_text(entry['shape'])}</dt>"
        f'<dd><span class="bar" style="width:{80 * entry["count"] / shapes[0]["count"]:.1f}%"></span>'
        f"{entry['count']:,}</dd>"
        for entry in shapes[:10]
    )
    more = f"<dt>and {len(shapes) - 10:,} more</dt>" * (len(shapes) > 10)
    return f'<div class="box"><dl>{rows}{more}</dl></div>'


def _card(image: Report, preview: Preview) -> str:
    figures = []
    for panel in preview.panels:
        buffer = io.BytesIO()
        panel.image.save(buffer, "PNG")
        source = "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
        caption = _safe(panel.caption)
        figures.append(
            f'<figure><div><img src="{source}" alt="Slice {caption}"></div><figcaption>{caption}</figcaption></figure>'
        )
    summary = (
        f"{image['format']}, {shape_text(image['shape'])} {image['dtype']}, spacing {spacing_text(image['spacing'])}"
    )
    header = _facts([(key, str(value)[:2000]) for key, value in image["meta"].items()])
    return (
        f'<article class="box"><h3>{_safe(image["name"])} <small>{_safe(summary)}</small></h3>'
        f'<div class="views"><div class="slices">{"".join(figures)}</div><div class="values">'
        f"{_histogram(preview.histogram)}{_legend(image['label'], preview.label_shares)}</div></div>"
        f"<details><summary>Header</summary>{header}</details></article>"
    )


def _histogram(values: Histogram) -> str:
    if not values.counts:
        return "<p>No value is finite.</p>"
    top = math.log1p(max(values.counts))
    bars = "".join(f"M{at} 100v-{100 * math.log1p(n) / top:.1f}h.9V100z" for at, n in enumerate(values.counts) if n)
    words = f"mean {values.mean:.4g}, standard deviation {values.std:.4g}"
    words += f"; {values.not_finite:.2%} NaN or infinite" * bool(values.not_finite)
    words += f". Log counts{', from a sample of the voxels' * values.is_sampled}."
    return (
        f'<svg role="img" aria-label="Histogram" viewBox="0 0 {len(values.counts)} 100" preserveAspectRatio="none">'
        f'<path d="{bars}"/></svg><div class="ends"><span>{values.low:.6g}</span><span>{values.high:.6g}</span></div>'
        f"<p>{words}</p>"
    )


def _legend(path: str | None, shares: dict[float, float]) -> str:
    if path is None:
        return ""
    labels = [code for code in shares if code]
    chips = "".join(
        f'<span class="chip"><i style="background:rgb{colour_of(code)}"></i>{code:g}: {100 * shares[code]:.2g}%</span> '
        for code in labels[:_MOST_LABELS]
    )
    more = f"and {len(labels) - _MOST_LABELS:,} more" * (len(labels) > _MOST_LABELS)
    return f"<p>Labels from {_safe(os.path.basename(path))}</p><p>{chips}{more}</p>"


def _table(images: list[Report]) -> str:
    rows = [
        (
            *(image["name"], image["format"], shape_text(image["shape"]), image["dtype"]),
            *(spacing_text(image["spacing"]), format_size(image["disk_bytes"]), format_size(image["float32_bytes"])),
        )
        for image in images[:_MOST_ROWS]
    ]
    head = "".join(
        f"<th>{title}</th>" for title in ("name", "format", "shape", "dtype", "spacing", "on disk", "as float32")
    )
    body = "".join("<tr>" + "".join(f"<td>{_safe(cell)}</td>" for cell in row) + "</tr>" for row in rows)
    more = f"<p>and {len(images) - _MOST_ROWS:,} more; --json lists all</p>" * (len(images) > _MOST_ROWS)
    return f'<div class="box"><table><tr>{head}</tr>{body}</table>{more}</div>'
