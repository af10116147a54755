"""Tick labels from user-supplied text, subsampled on every draw so that they never overlap."""

import bisect
from collections.abc import Sequence
from typing import Any

from ._support.formatting import escape_label
from ._support.optional_imports import require_extra

with require_extra("plot", "Plotting"):
    from matplotlib import rcParams
    from matplotlib.font_manager import FontProperties
    from matplotlib.ticker import Formatter, Locator

SMALL_FONT_SIZE = 8
# As multiples of the font size.
LINE_HEIGHT = 1.2
CHARACTER_WIDTH = 0.7


def _get_length_in_points(axis: Any) -> float:
    box = axis.axes.bbox
    return (box.width if axis.axis_name == "x" else box.height) * 72 / axis.axes.figure.dpi


class _SpacedLocator(Locator):
    """Selects visible `locations` that are at least `spacing` points apart. Earlier ones take precedence."""

    axis: Any

    def __init__(self, locations: Sequence[float], spacing: float) -> None:
        self.positions, self.spacing = locations, spacing  # pickled figures store these names

    def __call__(self) -> list[float]:
        low, high = sorted(self.axis.get_view_interval())
        min_distance = self.spacing * (high - low) / max(_get_length_in_points(self.axis), 1)
        ticks: list[float] = []
        for location in self.positions:
            i = bisect.bisect(ticks, location)
            adjacent_ticks = ticks[max(i - 1, 0) : i + 1]
            if low <= location <= high and all(abs(location - x) >= min_distance for x in adjacent_ticks):
                ticks.insert(i, location)
        return ticks


class _PlainFormatter(Formatter):
    axis: Any

    def __init__(self, texts: dict[float, str]) -> None:
        self.texts = texts

    def __call__(self, x: float, pos: int | None = None) -> str:
        return self.texts.get(x, "")

    def format_ticks(self, values: list[float]) -> list[str]:
        # Matplotlib creates ticks lazily, and a new tick would parse dollar signs as mathtext.
        for tick in self.axis.get_major_ticks(len(values)):
            for label in (tick.label1, tick.label2):
                label.set(parse_math=False, usetex=False)
        return super().format_ticks(values)


def truncate_label(label: Any, max_length: int = 36) -> str:
    """Return at most `max_length` characters. The middle is elided, since labels often share a prefix."""
    text = escape_label(label)
    if len(text) <= max_length:
        return text
    return f"{text[: max_length // 2]}…{text[-((max_length - 1) // 2) :]}"


def set_tick_labels(axis: Any, locations: Sequence[float], labels: Sequence[Any]) -> None:
    """Show as many of the labels as fit, preferring earlier ones. Zooming in shows more."""
    is_x_axis, axis_length = axis.axis_name == "x", _get_length_in_points(axis)
    box = axis.axes.bbox
    cross_axis_inches = (box.height if is_x_axis else box.width) / axis.axes.figure.dpi
    texts = [truncate_label(label, min(36, max(20, int(6 * cross_axis_inches)))) for label in labels]
    max_text_length = max(map(len, texts))
    font_size = FontProperties(size=rcParams[f"{axis.axis_name}tick.labelsize"]).get_size_in_points()
    if len(texts) > 20 or max_text_length > 12:
        font_size = min(font_size, SMALL_FONT_SIZE)
    label_width = (max_text_length * CHARACTER_WIDTH + 0.4) * font_size
    # The layout engine will still shrink the axes to fit the labels and a colorbar.
    fits_horizontally = is_x_axis and len(texts) * label_width < 0.8 * axis_length
    axis.set_tick_params(labelsize=font_size, labelrotation=90 if is_x_axis and not fits_horizontally else 0)
    float_locations = list(map(float, locations))
    spacing = label_width if fits_horizontally else LINE_HEIGHT * font_size
    axis.set_major_locator(_SpacedLocator(float_locations, spacing))
    axis.set_major_formatter(_PlainFormatter(dict(zip(float_locations, texts, strict=True))))
