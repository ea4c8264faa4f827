"""Numbers, with either decimal mark."""

import pyarrow as pa

from jaxnet_cli.files.arrow import count, matches, only, pc

_CURRENCY = "[$€£¥₹]"
_SPACE = "[ \u00a0\u202f]"


def read_numbers(cells: pa.Array) -> dict[str, pa.Array]:
    """The values if the decimal mark is a point, and if it is a comma. Other cells are null."""
    try:
        plain = pc.cast(cells, pa.float64())
    except pa.ArrowInvalid:
        if 2 * count(truths := only(matches(cells, "(?i:true|false)"), cells)) > count(cells):
            return dict.fromkeys(("point", "comma"), truths.cast(pa.bool_()).cast(pa.float64()))
        cells = _bare(cells)
        return {"point": _read(cells, ".", ","), "comma": _read(cells, ",", ".")}
    plain, dotted = only(pc.is_finite(plain), plain), pc.match_substring(cells, ".")
    if not pc.any(dotted).as_py():
        return {"point": plain, "comma": plain}
    grouped = only(pc.equal(pc.find_substring(pc.binary_reverse(cells.cast(pa.binary())), "."), 3), cells)
    return {"point": plain, "comma": pc.if_else(dotted, _read(grouped, ",", "."), plain)}


def _bare(cells: pa.Array) -> pa.Array:
    """Without the column's currency sign, and with percentages as fractions. A second currency stays."""
    odd = cells.filter(pc.match_substring_regex(cells, f"{_CURRENCY}|[%\u2212]"))
    if not len(odd):
        return cells
    cells = pc.replace_substring(cells, "\u2212", "-")
    if len(signs := pc.extract_regex(odd, f"(?P<sign>{_CURRENCY})").drop_null()):
        sign = f"[{signs[0]['sign'].as_py()}]"
        cells = pc.replace_substring_regex(cells, f"^(-?){sign}{_SPACE}?|{_SPACE}?{sign}$", r"\1")
    return pc.replace_substring_regex(cells, f"{_SPACE}?%$", "e-2")


def _read(cells: pa.Array, decimal: str, thousands: str) -> pa.Array:
    group = f"(?:[{thousands}'\u2019]|{_SPACE})"
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+)"
    cells = only(
        matches(cells, rf"[+-]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?"), cells
    )
    if count(cells) and pc.any(pc.match_substring_regex(cells, group)).as_py():
        cells = pc.replace_substring_regex(cells, group, "")
    values = pc.cast(pc.replace_substring(cells, decimal, "."), pa.float64())
    return only(pc.is_finite(values), values)
