"""HTML and SVG for notebooks. Text is always escaped, and takes the page's colour."""

import html
from collections.abc import Iterable, Sequence

BLUE, ORANGE, GREEN, RED = "#2f81f7", "#e8710a", "#2da44e", "#e5484d"
MOST_ROWS = 200  # of a table


class Markup(str):
    """Finished markup, which is not escaped again."""


def tag(name: str, *children: object, **attributes: object) -> Markup:
    """An element. In attribute names `_` stands for `-`."""
    listed = "".join(f' {k.replace("_", "-")}="{_escaped(v)}"' for k, v in attributes.items())
    inner = "".join(c if isinstance(c, Markup) else _escaped(c) for c in children)
    return Markup(f"<{name}{listed}>{inner}</{name}>")


def svg(width: float, height: float, *children: object, label: str) -> Markup:
    """A picture that shrinks to fit the page."""
    return tag(
        "svg", *children, xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {width} {height}",
        width=width, height=height, role="img", aria_label=label,
        style="max-width:100%;height:auto;font:12px sans-serif;vertical-align:middle",
    )  # fmt: skip


def text(x: float, y: float, content: object, anchor: str = "start", **more: object) -> Markup:
    """SVG text, centred vertically on `y`."""
    more = {"fill": "currentColor", "dominant_baseline": "central"} | more
    return tag("text", content, x=x, y=y, text_anchor=anchor, **more)


def table(
    head: Sequence[str], rows: Iterable[Sequence[object]], caption: str, right: Sequence[int] = ()
) -> Markup:
    """A table with its `caption` below; the columns in `right` hold numbers."""

    def line(cells: Sequence[object], name: str) -> Markup:
        style = "padding:2px 8px;white-space:pre;text-align:"
        made = (
            tag(name, cell, style=style + ("right" if column in right else "left"))
            for column, cell in enumerate(cells)
        )
        return tag("tr", *made)

    body = [line(row, "td") for row in rows]
    parts = [tag("table", tag("thead", line(head, "th")), tag("tbody", *body))] if body else []
    return block(*parts, tag("p", caption, style="opacity:0.7;margin:4px 8px"))


def block(*children: object) -> Markup:
    """A container in which Jupyter does not take `$` for mathematics."""
    return tag("div", *children, **{"class": "tex2jax_ignore mathjax_ignore"})


def size_text(count: float) -> str:
    """A number of bytes with a decimal unit."""
    units = ["B", "kB", "MB", "GB", "TB"]
    while count >= 999.5 and len(units) > 1:
        count, units = count / 1000, units[1:]
    return f"{count:.3g} {units[0]}"


def _escaped(value: object) -> str:
    printable = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))
    return html.escape(printable)
