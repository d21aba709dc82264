"""Renders the coverage matrix."""

import dataclasses
import html
import json
from collections import defaultdict
from collections.abc import Sequence

from rich.console import Group
from rich.markup import escape
from rich.table import Column, Table
from rich.text import Text

from xfused.registry import Cell

# A kernel kind's colour in a terminal, its colour on a page, and its meaning.
KINDS = {
    "native": ("green", "#b7e4c7", "xfused's C++ or CUDA"),
    "xla": ("cyan", "#b8e0f0", "traced into the XLA graph"),
    "torch": ("blue", "#cdd7f7", "PyTorch's own kernel"),
    "fp16-bits": ("magenta", "#e8cdf0", "the float16 kernel, on the same bits"),
    "plugin": ("bright_magenta", "#f7cde0", "from another package"),
    "decomposition": ("yellow", "#fbe7a8", "PyTorch primitives, on the same device"),
    "unsupported": ("red", "#eeeeee", "the op does not take this dtype"),
}


def _short(dtype: str) -> str:
    return dtype.replace("float", "f").replace("uint", "u").replace("int", "i")


def _devices(cells: Sequence[Cell]) -> list[str]:
    return list(dict.fromkeys(cell.device for cell in cells))


def _grouped(cells: Sequence[Cell]) -> dict[str, dict[str, dict[str, list[Cell]]]]:
    """By op, device and kind."""
    groups: dict[str, dict[str, dict[str, list[Cell]]]] = defaultdict(lambda: defaultdict(dict))
    for cell in cells:
        if cell.kernel != "unsupported":
            groups[cell.op][cell.device].setdefault(cell.kernel, []).append(cell)
    return groups


def _label(kind: str, cells: Sequence[Cell]) -> str:
    names = " ".join(_short(cell.dtype) for cell in cells)
    names = names.replace("f16 bf16 f32 f64", "floats").replace("u8 i8 i16 i32 i64", "ints")
    return f"{kind}: {names}"


def notes(cells: Sequence[Cell]) -> list[str]:
    """Each distinct reason, once per device."""
    explained = (cell for cell in cells if cell.reason and cell.kernel != "unsupported")
    return list(dict.fromkeys(f"{cell.device}: {cell.reason}" for cell in explained))


def as_table(cells: Sequence[Cell]) -> Group:
    table = Table(
        Column("op", no_wrap=True),
        *map(escape, _devices(cells)),
        title="Kernels (dim: not on this machine)",
    )
    for op, by_device in _grouped(cells).items():
        columns = (
            Text("\n").join(
                Text(_label(kind, group), KINDS[kind][0] + " dim" * (not group[0].available))
                for kind, group in by_device[device].items()
            )
            for device in _devices(cells)
        )
        table.add_row(op, *columns)
    return Group(table, *map(Text, ["floats = f16 bf16 f32 f64", *notes(cells)]))


def _markdown_text(text: str) -> str:
    escaped = "".join("\\" + char if char in "\\`*_[]|<>&#" else char for char in text)
    return " ".join(escaped.split())


def markdown_table(cells: Sequence[Cell]) -> str:
    devices = _devices(cells)
    rows = [["op", *map(_markdown_text, devices)], ["---"] * (1 + len(devices))]
    for op, by_device in _grouped(cells).items():
        labels = ([_label(*group) for group in by_device[device].items()] for device in devices)
        rows.append([f"`{op}`", *map("<br>".join, labels)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def as_markdown(cells: Sequence[Cell]) -> str:
    bullets = "".join(f"\n- {_markdown_text(note)}" for note in notes(cells))
    return f"{markdown_table(cells)}\n{bullets}"


def as_json(cells: Sequence[Cell]) -> str:
    return json.dumps([dataclasses.asdict(cell) for cell in cells], indent=1)


_STYLE = """
body { font: 15px/1.4 system-ui, sans-serif; margin: 2rem; color: #1b1b1b; background: #fff }
table { border-collapse: collapse } th { text-align: left }
th, td { padding: .35rem .8rem; border-bottom: 1px solid #ddd; vertical-align: top }
thead th { position: sticky; top: 0; background: #fff } tbody th { font: 14px monospace }
span { display: inline-block; padding: 0 .45rem; margin: 1px; border: 1px solid transparent;
       border-radius: 4px; background: var(--kind) }
span.absent { background: none; border: 1px dashed #999; color: #555 }
small { margin-right: .4rem } ul { padding: 0; list-style: none }
"""


def as_html(cells: Sequence[Cell]) -> str:
    def chip(text: str, kind: str, available: bool = True, reason: str = "") -> str:
        attributes = f'style="--kind:{KINDS[kind][1]}" title="{html.escape(reason or kind)}"'
        absent = "" if available else ' class="absent"'
        return f"<span {attributes}{absent}>{html.escape(text)}</span>"

    def group(kind: str, members: Sequence[Cell]) -> str:
        chips = (chip(_short(cell.dtype), kind, cell.available, cell.reason) for cell in members)
        return f"<div><small>{kind}</small>{''.join(chips)}</div>"

    devices = _devices(cells)
    rows = "\n".join(
        f"<tr><th>{html.escape(op)}</th>"
        + "".join(
            f"<td>{''.join(group(*each) for each in by_device[device].items())}</td>"
            for device in devices
        )
        + "</tr>"
        for op, by_device in _grouped(cells).items()
    )
    used = {cell.kernel for cell in cells} - {"unsupported"}
    legend = [f"{chip(kind, kind)} {html.escape(KINDS[kind][2])}" for kind in KINDS if kind in used]
    legend.append(f"{chip('dashed', 'native', available=False)} cannot run on this machine")
    items = "".join(f"<li>{item}</li>" for item in [*legend, *map(html.escape, notes(cells))])
    headings = "".join(f"<th>{html.escape(name)}</th>" for name in ["op", *devices])
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>xfused kernels</title><style>{_STYLE}</style></head>\n"
        f"<body><h1>xfused kernels</h1><ul>{items}</ul>\n"
        f"<table><thead><tr>{headings}</tr></thead><tbody>\n{rows}\n</tbody></table></body></html>"
    )
