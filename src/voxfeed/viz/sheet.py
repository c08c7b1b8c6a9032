"""Laying out captioned panels on one picture."""

from PIL import Image, ImageDraw, ImageFont

from voxfeed.viz.views import Panel, legible

_COLUMNS = 4
_GAP = 6
_CAPTION = 16
_GROUND, _INK = (24, 26, 31), (225, 228, 234)


def sheet(groups: list[list[Panel]], size: int) -> Image.Image:
    """A row holds whole groups where they are short enough."""
    longest = max(map(len, groups))
    columns = 3 if longest % 3 == 0 else _COLUMNS
    panels = [panel for group in groups for panel in group]
    rows = [panels[start : start + columns] for start in range(0, len(panels), columns)]
    heights = [_CAPTION + max(panel.image.height for panel in row) + _GAP for row in rows]
    picture = Image.new("RGB", (len(rows[0]) * (size + _GAP) + _GAP, sum(heights) + _GAP), _GROUND)
    font = ImageFont.load_default(12)
    for number, row in enumerate(rows):
        for column, panel in enumerate(row):
            left, top = _GAP + column * (size + _GAP), _GAP + sum(heights[:number])
            caption = Image.new("RGB", (size, _CAPTION), _GROUND)  # which cuts a long one short
            ImageDraw.Draw(caption).text((0, 0), legible(panel.caption[:200]), _INK, font)
            picture.paste(caption, (left, top))
            picture.paste(panel.image, (left, top + _CAPTION))
    return picture
