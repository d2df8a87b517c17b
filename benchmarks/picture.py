"""Draws docs/speed.svg from the tables of docs/performance.md: `python -m benchmarks.picture`.

The SVG is written as text, so that its bytes depend on no plotting library's version.
"""

from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
PAGE, FILE = DOCS / "performance.md", DOCS / "speed.svg"
# A section of the page, and its title in the picture.
PANELS = {
    "A training step": "A training step, beside PyTorch",
    "New cells": "Steps of your own with gradients, beside lax.scan",
    "Serving": "A stream's call, beside the better of ONNX Runtime and OpenVINO",
}
CAPTION = "Times as fast as the peer, on two CPU cores, at equal precision. The line marks a tie."
WIDTH, ROW, MARGIN, BARS_START, LONGEST_BAR = 720, 20, 16, 290, 370
# With a ground of its own it is legible even where the page's theme is not the system's.
STYLE = """
text { font-family: sans-serif; font-size: 13px; fill: #1f2328 }
.title { font-weight: bold } .ground { fill: #fff }
.faster { fill: #2f81f7 } .slower { fill: #d9822b } line { stroke: #1f2328 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .ground { fill: #161b22 } line { stroke: #e6edf3 }
}
"""


def ratios(page: str, section: str) -> dict[str, float]:
    """The "Ratio" of each row of a section's first table."""
    text = page.split(f"## {section}\n")[1]
    table = text[text.index("\n|") :].strip().split("\n\n")[0].replace("`", "")
    head, _, *rows = ([cell.strip() for cell in r.split("|")[1:-1]] for r in table.splitlines())
    found = {}
    for row in rows:
        cells = dict(zip(head, row, strict=True))
        label = f"{row[0]}: {cells['Layers']}" if "Layers" in cells else row[0]
        found[label] = float(cells["Ratio"])
    return found


def text_at(x: float, y: int, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}"{attributes}>{escape(words)}</text>'


def draw(page: str) -> str:
    panels = {title: ratios(page, section) for section, title in PANELS.items()}
    unit = LONGEST_BAR / max(max(bars.values()) for bars in panels.values())
    tie, y, parts = BARS_START + unit, ROW + 4, []
    for title, bars in panels.items():
        parts.append(text_at(MARGIN, y, title, ' class="title"'))
        top = y + 6
        for label, ratio in bars.items():
            y += ROW
            kind, length = "faster" if ratio >= 1 else "slower", ratio * unit
            parts += [
                text_at(BARS_START - 8, y, label, ' text-anchor="end"'),
                f'<rect class="{kind}" x="{BARS_START}" y="{y - 11}" width="{length:.0f}" '
                'height="13"/>',
                text_at(max(BARS_START + length, tie) + 6, y, f"{ratio:.1f}×"),
            ]
        parts.append(f'<line x1="{tie:.0f}" x2="{tie:.0f}" y1="{top}" y2="{y + 5}"/>')
        y += ROW + 10
    height = y + MARGIN
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        f'viewBox="0 0 {WIDTH} {height}">',
        f"<style>{STYLE}</style>",
        f'<rect class="ground" width="{WIDTH}" height="{height}" rx="6"/>',
        *parts,
        text_at(MARGIN, y, CAPTION),
        "</svg>\n",
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    FILE.write_text(draw(PAGE.read_text(encoding="utf-8")), encoding="utf-8", newline="\n")
