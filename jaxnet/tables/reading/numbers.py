"""Numbers, with either decimal mark and perhaps a unit."""

import re
from collections import Counter

import numpy as np
import pyarrow as pa

from jaxnet.tables.reading.arrow import count, matches, only, pc
from jaxnet.tables.reading.frames import Numbers

MARKS = "point", "comma"

_SPACE = "[ \u00a0\u202f]"
_SIGN = "[$€£¥₹₩₽₺₪]"
_CODES = (
    "USD|EUR|GBP|JPY|CHF|CAD|AUD|NZD|CNY|RMB|INR|SEK|NOK|DKK|PLN|CZK|HUF|BRL|MXN|ZAR|SGD|HKD|KRW|RUB|TRY|AED"
)
_CURRENCY = re.compile(rf"[A-Z]{{0,2}}{_SIGN}|{_CODES}|Rs\.?|kr\.?|Fr\.")
_UNIT = rf"(?![eE]\d)(?:[^\W\d_]|°|{_SIGN})(?:[^\W\d_]|[/. ]){{0,14}}(?:(?<=[mtnid])[23])?"
_WITH_UNIT = re.compile(
    rf"[-+(\u2212]*(?:(?P<before>{_CURRENCY.pattern})\s?[-(]?[\d.,'\s]+|[\d.,'\s]*\d\s?(?P<after>{_UNIT}))\)?"
)
_SAMPLE = 500


def is_currency(unit: str) -> bool:
    return bool(_CURRENCY.fullmatch(unit))


def unit_of(cells: pa.Array) -> str:
    """The currency that any of the cells name, or else the unit that most of them do."""
    signed = cells.filter(pc.match_substring_regex(cells, _SIGN))
    cells = signed if len(signed) else cells.drop_null()
    sample = cells.take(np.arange(0, len(cells), len(cells) // _SAMPLE + 1)).to_pylist()
    found = Counter(match["before"] or match["after"] for match in map(_WITH_UNIT.fullmatch, sample) if match)
    common = (unit for unit, times in found.most_common(1) if is_currency(unit) or 2 * times > len(sample))
    return next(common, "")


def read_numbers(cells: pa.Array, unit: str = "") -> dict[str, Numbers]:
    """The values if the decimal mark is a point, and if it is a comma. Other cells are NaN."""
    try:
        plain = pc.cast(cells, pa.float64())
    except pa.ArrowInvalid:
        if 2 * count(truths := only(matches(cells, "(?i:true|false)"), cells)) > count(cells):
            return dict.fromkeys(MARKS, _finite(truths.cast(pa.bool_()).cast(pa.float64())))
        cells = _bare(cells, unit)
        return {"point": _read(cells, ".", ","), "comma": _read(cells, ",", ".")}
    plain, dotted = _finite(plain), pc.match_substring(cells, ".").fill_null(False)
    if not pc.any(dotted).as_py():
        return dict.fromkeys(MARKS, plain)
    grouped = only(pc.equal(pc.find_substring(pc.binary_reverse(cells.cast(pa.binary())), "."), 3), cells)
    return {"point": plain, "comma": np.where(dotted, _read(grouped, ",", "."), plain)}


def _bare(cells: pa.Array, unit: str) -> pa.Array:
    """Without the column's unit, with a leading minus, and with percentages as fractions."""
    if unit:
        name = re.escape(unit.removesuffix("s")) + "s?" if len(unit) > 3 else re.escape(unit)
        pattern = rf"^([-+(\x{{2212}}]?){name}{_SPACE}?|{_SPACE}?{name}(\)?)$"
        if not is_currency(unit):  # 950 beside 1.2k is not in thousands
            cells = only(pc.match_substring_regex(cells, f"{pattern}|^0$"), cells)
        cells = pc.replace_substring_regex(cells, pattern, r"\1\2")
    if not pc.any(pc.match_substring_regex(cells, "[%\u2212)]|-$")).as_py():
        return cells
    cells = pc.replace_substring_regex(cells, "^\\((.+)\\)$|^(.+)-$|^\u2212(.+)$", r"-\1\2\3")
    return pc.replace_substring_regex(cells, f"{_SPACE}?%$", "e-2")


def _read(cells: pa.Array, decimal: str, thousands: str) -> Numbers:
    group = f"(?:[{thousands}'\u2019]|{_SPACE})"
    lakhs = r"|[1-9]\d?(?:,\d\d)+,\d{3}" if thousands == "," else ""
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+{lakhs})"
    cells = only(
        matches(cells, rf"[+-]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?"), cells
    )
    if count(cells) and pc.any(pc.match_substring_regex(cells, group)).as_py():
        cells = pc.replace_substring_regex(cells, group, "")
    return _finite(pc.cast(pc.replace_substring(cells, decimal, "."), pa.float64()))


def _finite(values: pa.Array) -> Numbers:
    return np.asarray(only(pc.is_finite(values), values))
