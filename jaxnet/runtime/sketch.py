"""Learning curves as small SVG pictures, so that a notebook shows them without matplotlib."""

from collections.abc import Mapping
from html import escape

import numpy as np

_WIDTH, _HEIGHT, _LEFT, _TOP = 220, 110, 55, 22
_MOST_POINTS = 500
_STYLES = {"training": 'stroke="#0072B2"', "validation": 'stroke="#E69F00" stroke-dasharray="5 3"'}


def sketches(history: Mapping[str, np.ndarray]) -> list[str]:
    """One picture for each score, with its validation curve beside it."""
    names = dict.fromkeys(name.removeprefix("val_") for name in history)
    curves = ({"training": history.get(name), "validation": history.get(f"val_{name}")} for name in names)
    return [
        _sketch(name, {k: v for k, v in own.items() if v is not None})
        for name, own in zip(names, curves, strict=True)
    ]


def _sketch(name: str, curves: dict[str, np.ndarray]) -> str:
    finite = np.concatenate([values[np.isfinite(values)] for values in curves.values()])
    if not finite.size:
        return ""
    low, high, last = finite.min(), finite.max(), max(map(len, curves.values())) - 1
    right, bottom = _LEFT + _WIDTH, _TOP + _HEIGHT
    parts = [
        f'<path d="M{_LEFT} {_TOP}V{bottom}H{right}" fill="none" stroke="currentColor" opacity=".4"/>',
        _text(_LEFT, _TOP - 8, "start", name + (" (dashed: validation)" if "validation" in curves else "")),
        _text(_LEFT - 4, _TOP + 8, "end", f"{high:.3g}"),
        _text(_LEFT - 4, bottom, "end", f"{low:.3g}"),
        _text(_LEFT, bottom + 14, "start", "0"),
        _text(right, bottom + 14, "end", f"epoch {last}"),
    ]
    for kind, values in curves.items():
        epochs = np.unique(
            np.linspace(0, len(values) - 1, min(len(values), _MOST_POINTS)).round().astype(int)
        )
        epochs = epochs[np.isfinite(values[epochs])]
        across = _LEFT + _WIDTH * epochs / max(last, 1)
        down = bottom - _HEIGHT * (values[epochs] - low) / (high - low or 1)
        # The first point is given twice, so that a single epoch shows as a dot.
        points = [f"{x:.1f},{y:.1f}" for x, y in zip(across, down, strict=True)]
        line = f'fill="none" stroke-width="2" stroke-linecap="round" {_STYLES[kind]}'
        parts.append(f'<polyline points="{" ".join(points[:1] + points)}" {line}/>')
    size = f'width="{right + 15}" height="{bottom + 22}" font-size="11" fill="currentColor"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size}>{"".join(parts)}</svg>'


def _text(x: int, y: int, anchor: str, text: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'
