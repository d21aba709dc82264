"""Draws speed-up, and share of the floor, against size."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from xfused.bench.measure import TARGET_OVER_FLOOR, TARGET_SPEED_UP, Measurement

PANELS: tuple[tuple[str, Callable[[Measurement], float], float, str], ...] = (
    ("Speed-up over the fastest peer", lambda each: each.speed_up, TARGET_SPEED_UP, "{:g}x"),
    (
        "Speed as a share of a plain copy's",
        lambda each: 1 / each.over_floor,
        1 / TARGET_OVER_FLOOR,
        "{:.0%}",
    ),
)


def plot(measurements: Sequence[Measurement], path: Path) -> None:
    """A line per op, through the geometric mean of its cells at each size.

    Ops that only call PyTorch's kernel are left out, unless there are no others.
    """
    groups: dict[str, dict[int, list[Measurement]]] = defaultdict(lambda: defaultdict(list))
    ours = [each for each in measurements if each.kernel != "torch"]
    for each in ours or measurements:
        groups[each.op][each.tokens].append(each)
    sizes = sorted({each.tokens for each in measurements})
    figure = Figure(figsize=(12, 5.6), layout="constrained")
    for axes, (title, value, target, label) in zip(figure.subplots(1, 2), PANELS, strict=True):
        for position, (op, cells) in enumerate(groups.items()):
            tokens = sorted(cells)
            means = [statistics.geometric_mean(map(value, cells[count])) for count in tokens]
            style = {
                "color": colormaps["tab10"](position % 10),
                "marker": "os^"[position // 10 % 3],
            }
            axes.plot(tokens, means, label=op, markersize=4, linewidth=1.3, **style)
        axes.axhline(target, color="black", linestyle="--", linewidth=1, label="target")
        axes.set(title=title, xlabel="tokens")
        axes.set_xscale("log")
        axes.set_yscale("log", base=2)
        axes.set_xticks(sizes, map(str, sizes))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda y, _, label=label: label.format(y)))
        axes.minorticks_off()
        axes.grid(alpha=0.25)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", fontsize="small")
    figure.savefig(path, dpi=110)
