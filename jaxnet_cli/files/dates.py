"""Dates and times, with the day or the month first."""

import numpy as np
import pyarrow as pa

from jaxnet_cli.files.arrow import pc

DATE = pa.timestamp("us")
_NAMES = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTHS = {name[:letters]: month for month, name in enumerate(_NAMES, 1) for letters in (3, 4, 9)}
_PATTERN = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    r"(?P<a>\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?(?P<mark>[-/]|\.? ?)"
    r"(?P<b>\d{1,2}|[a-z]{3,9})(?:st|nd|rd|th)?(?P<second_mark>[-/]|\.?,? ?)(?P<c>\d{1,4})"
    r"(?:(?:t|,? +)(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:\.\d+)?))?"
    r"[ \x{202f}]?(?P<half>[ap]m)? ?(?:z|utc|gmt)?(?:(?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?)?$"
)


def read_dates(cells: pa.Array) -> dict[str, pa.Array]:
    """The times in UTC if the day comes first, and if the month does. Other cells are null."""
    try:
        return dict.fromkeys(("day-first", "month-first"), pc.cast(cells, DATE))
    except pa.ArrowInvalid:
        pass
    coded = pc.dictionary_encode(cells)
    texts = pc.replace_substring_regex(pc.utf8_lower(coded.dictionary), r"^(\d{4}-\d\d)$", r"\1-01")
    texts = pc.replace_substring_regex(texts, r"^([12]\d{3})(\d\d)(\d\d)$", r"\1-\2-\3")
    found = pc.extract_regex(texts, _PATTERN)
    parts = {field.name: part.fill_null("") for field, part in zip(found.type, found.flatten(), strict=True)}
    return {
        order: _times(parts, order == "day-first").take(coded.indices)
        for order in ("day-first", "month-first")
    }


def _times(parts: dict[str, pa.Array], day_first: bool) -> pa.Array:
    def has(part: str, pattern: str) -> np.ndarray:
        return pc.match_substring_regex(parts[part], pattern).to_numpy(zero_copy_only=False)

    a, b, c = (_number(parts[part]).astype(np.int64) for part in "abc")
    a_named, b_named, dotted = has("a", "[a-z]"), has("b", "[a-z]"), has("mark", r"\.")
    year_first, short_year = has("a", r"\d{4}"), has("c", r"^\d\d$")
    month_first = a_named | (~b_named & ~dotted & ~year_first & (not day_first))
    year = np.where(year_first, a, c + short_year * np.where(c < 69, 2000, 1900))
    month = np.where(month_first, a, b)
    day = np.select([year_first, month_first], [c, b], a)
    start = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    date = start.astype("datetime64[D]") + (day - 1).astype("timedelta64[D]")

    hour, twelve = _number(parts["hour"]), has("half", "m")
    valid = (year >= 1000) & (month >= 1) & (month <= 12) & (date.astype("datetime64[M]") == start)
    valid &= ~(a_named & b_named) & (hour <= np.where(twelve, 12, 23))
    # Digits alone need the same mark twice, and a version such as 1.2.10 is no date.
    marked = has("mark", "[-/.]") & pc.equal(parts["mark"], parts["second_mark"]).to_numpy(
        zero_copy_only=False
    )
    version = dotted & short_year & ~year_first & ~(has("a", r"\d\d") & has("b", r"\d\d"))
    valid &= a_named | b_named | (marked & ~version)

    hour = np.where(twelve, hour % 12 + 12 * has("half", "p"), hour)
    zone = np.where(has("sign", "-"), -1, 1) * (60 * _number(parts["hours"]) + _number(parts["minutes"]))
    seconds = 60 * (60 * hour + _number(parts["minute"]) - zone) + _number(parts["second"])
    return pa.array(date + np.round(seconds * 1e6).astype("timedelta64[us]"), DATE, mask=~valid)


def _number(part: pa.Array) -> np.ndarray:
    """Digits, or the name of a month. Anything else is 0."""
    coded = pc.dictionary_encode(part)
    texts = coded.dictionary.to_pylist()
    values = [float(text) if text[:1].isdigit() else _MONTHS.get(text, 0) for text in texts]
    return np.array(values, np.float64)[coded.indices.to_numpy()]
