"""Draws rates as bars: a panel for each workload, on its own scale."""

from html import escape

Rates = dict[str, dict[str, float]]  # by workload, by contender

_PANEL, _BAR, _LABELS, _ROW, _COLUMNS = 290, 150, 80, 20, 3
_STYLE = """text{font:12px system-ui,sans-serif;fill:#24292f}.title{font-weight:600}rect{fill:#afb8c1}.us{fill:#0969da}
@media(prefers-color-scheme:dark){text{fill:#e6edf3}rect{fill:#57606a}.us{fill:#58a6ff}}"""


def draw(rates: Rates, title: str, us: str) -> str:
    height = (max(map(len, rates.values())) + 2) * _ROW
    parts = [f'<text class="title" x="0" y="14">{escape(title)}</text>']
    for index, (workload, by_contender) in enumerate(rates.items()):
        left, top = index % _COLUMNS * _PANEL, 2 * _ROW + index // _COLUMNS * height
        unit = "prompt" if workload == "prefill" else "output"
        parts.append(f'<text class="title" x="{left}" y="{top}">{workload}: {unit} tokens a second</text>')
        for row, (name, rate) in enumerate(by_contender.items(), 1):
            x, y, width = left + _LABELS, top + row * _ROW, _BAR * rate / max(by_contender.values())
            kind = ' class="us"' if name == us else ""
            parts.append(f'<text x="{left}" y="{y}">{escape(name)}</text>')
            parts.append(f'<rect{kind} x="{x}" y="{y - 12}" width="{width:.0f}" height="15" rx="2"/>')
            parts.append(f'<text x="{x + width + 6:.0f}" y="{y}">{rate:.0f}</text>')
    size = f'width="{_COLUMNS * _PANEL}" height="{_ROW + -(-len(rates) // _COLUMNS) * height}"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img"><style>{_STYLE}</style>', *parts, "</svg>\n"]
    )
