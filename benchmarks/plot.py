"""Draw docs/speed.svg from the tables of docs/performance.md that end in a ratio."""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
_LABELS, _UNIT, _ROW = 340, 90, 26  # pixels


def main() -> None:
    page = (DOCS / "performance.md").read_text().partition("## Decode attention")[0]
    rows = re.findall(r"^\| ([^|]+) \|.* \| (\d\.\d\d)\N{MULTIPLICATION SIGN} \|$", page, re.M)
    width = _LABELS + round(_UNIT * max(float(ratio) for _, ratio in rows)) + 60
    height, level = _ROW * (len(rows) + 1) + 12, _LABELS + _UNIT
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<path d="M{level} 4v{height - _ROW}" stroke="#888" stroke-dasharray="3"/>',
        f'<text x="{level}" y="{height - 8}" text-anchor="middle">level with the peer</text>',
    ]
    for index, (label, ratio) in enumerate(rows):
        y, length = 8 + index * _ROW, round(_UNIT * float(ratio))
        colour, text = "#2a6fb0" if length >= _UNIT else "#c98a3a", escape(label.replace("`", ""))
        parts += [
            f'<text x="{_LABELS - 8}" y="{y + 13}" text-anchor="end">{text}</text>',
            f'<rect x="{_LABELS}" y="{y}" width="{length}" height="18" fill="{colour}"/>',
            f'<text x="{_LABELS + max(length, _UNIT) + 6}" y="{y + 13}">{ratio}&#215;</text>',
        ]
    (DOCS / "speed.svg").write_text("\n".join([*parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
