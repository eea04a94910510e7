"""Line charts as SVG. They have no background and take their text's colour from the page, so they suit any theme."""

import io
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_COLOURS = ("#3b82f6", "#e8710a", "#16a37f", "#d6479b", "#9b6ef3", "#c9a100", "#e5484d", "#1ba8c4", "#7c9a2d")
_MARKERS = "osD^v"
_MAX_MARKED_POINTS = 40
_WIDE_RANGE = 30
_STYLE: dict[Any, object] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "paceline",
    "font.size": 9,
    "text.parse_math": False,
    "axes.formatter.useoffset": False,
    "axes.edgecolor": "#88888888",
    "axes.grid": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#888888",
    "grid.alpha": 0.2,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "lines.markersize": 4,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}


class Line(NamedTuple):
    label: str
    points: Sequence[tuple[float, float]]
    colour: int
    dashed: bool = False


class Chart(NamedTuple):
    title: str
    svg: Markup


def draw(title: str, lines: Sequence[Line], x_label: str, *, log2_x: bool = False) -> Chart | None:
    """Returns None if there is nothing to draw. `log2_x` suits counts of workers."""
    if not (lines := [line for line in lines if line.points]):
        return None
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()  # the user's own settings might call for TeX
        matplotlib.rcParams.update(_STYLE)
        warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts draw the text
        figure = Figure(figsize=(4.8, 2.7 + 0.1 * len(lines)), layout="constrained")
        axes = figure.subplots()
        _plot(axes, lines, log2_x=log2_x)
        axes.set_xlabel(x_label)
        # Matplotlib would leave out a label that starts with an underscore.
        figure.legend(axes.lines, [f" {line.label}" for line in lines], loc="outside lower center", ncols=2)
        text = io.StringIO()
        figure.savefig(
            text, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    svg = text.getvalue()
    return Chart(title, Markup(svg[svg.index("<svg") :]))  # Matplotlib has escaped the labels


def _plot(axes: Axes, lines: Sequence[Line], *, log2_x: bool) -> None:
    for label, points, colour, dashed in lines:
        cycle, position = divmod(colour, len(_COLOURS))
        marker = "" if dashed or len(points) > _MAX_MARKED_POINTS else _MARKERS[cycle % len(_MARKERS)]
        xs, ys = zip(*sorted(points), strict=True)
        axes.plot(xs, ys, label=label, color=_COLOURS[position], marker=marker, linestyle="--" if dashed else "-")
    if log2_x:
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
    else:
        is_count = all(x == int(x) for line in lines for x, _ in line.points)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=is_count, min_n_ticks=1))
    if log2_x and 0 < _WIDE_RANGE * axes.dataLim.y0 < axes.dataLim.y1:  # Large predictions would flatten the rest.
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.minorticks_off()
    else:
        axes.update_datalim([(lines[0].points[0][0], 0)])
        axes.set_ylim(bottom=min(0, axes.dataLim.y0))
