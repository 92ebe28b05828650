"""A sheet's numbers and dates as text.

A spreadsheet keeps no trace of what was typed but the cell's format: 007 is 7 shown as "000".
"""

import datetime
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any

# These stand for "the reader's own short date", which has no one spelling.
_LOCAL_DATES = ("mm-dd-yy", "m/d/yy h:mm", "General")
_LITERAL = r'"[^"]*"|\\.|_.|\*.|\[[^\]]*\]'
_DATE_CODE = re.compile(rf"{_LITERAL}|AM/PM|y+|m+|d+|h+|s+|.", re.I)
_NUMBER_CODE = re.compile(rf"{_LITERAL}|[#0][#0,]*(?:\.[#0]+)?|.")


def as_shown(value: Any, code: str | None) -> str:
    code = code or "General"
    if value is None:
        return ""
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, int | float):
        return _number(value, code)
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}" + (f":{seconds:02}" if "s" in code else "")
    if code in _LOCAL_DATES:
        return str(value).removesuffix(" 00:00:00")
    return _date(value, code.split(";")[0])


def _literal(token: str) -> str:
    if token.startswith("[$"):  # a currency and its locale, as in [$€-407]
        return token[2:-1].split("-")[0]
    if len(token) > 1 and token[0] in "[_*":  # colours and padding
        return ""
    return token.strip('"') if token[0] == '"' else token.removeprefix("\\")


def _number(value: float, code: str) -> str:
    general = str(value) if isinstance(value, int) else f"{value:.15g}"  # Excel's own precision
    sections = code.split(";")
    own_sign = value < 0 and len(sections) > 1
    tokens = _NUMBER_CODE.findall(sections[1] if own_sign else sections[0])
    patterns = [token for token in tokens if token[0] in "#0"]
    # Fractions, exponents and phone numbers have several groups of digits.
    if len(patterns) != 1 or "?" in tokens:
        return general
    number = abs(Decimal(general)) * (100 if "%" in tokens else 1)
    shown = (_digits(number, token) if token in patterns else _literal(token) for token in tokens)
    return ("-" if value < 0 and not own_sign else "") + "".join(shown).strip()


def _digits(number: Decimal, pattern: str) -> str:
    whole_code, _, fraction_code = pattern.partition(".")
    step = Decimal(1).scaleb(-len(fraction_code))
    rounded = number.quantize(step, ROUND_HALF_UP, Context(prec=1000))
    whole, _, fraction = format(rounded, ",f" if "," in whole_code else "f").partition(".")
    fraction = fraction.rstrip("0").ljust(fraction_code.count("0"), "0")
    return whole.zfill(whole_code.count("0")) + ("." + fraction if fraction else "")


def _date(value: datetime.date | datetime.time, code: str) -> str:
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date(1900, 1, 1), value)
    when = datetime.datetime(*value.timetuple()[:6])
    tokens = _DATE_CODE.findall(code)
    hour = (when.hour % 12 or 12) if "AM/PM" in code.upper() else when.hour
    numbers = {"d": when.day, "m": when.month, "h": hour, "s": when.second}
    words = {"yy": "%y", "yyyy": "%Y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A"}
    fields = [(i, token[0].lower()) for i, token in enumerate(tokens) if token[0] in "ymdhsYMDHS"]
    letters = "".join(letter for _, letter in fields)
    # "m" means minutes after hours or before seconds.
    minutes = {fields[match.start()][0] for match in re.finditer("(?<=h)m|m(?=s)", letters)}

    def shown(index: int, token: str) -> str:
        lower = token.lower()
        if lower == "am/pm":
            return "AM" if when.hour < 12 else "PM"
        if lower in words:
            return when.strftime(words[lower])
        if lower[0] in numbers:
            return str(when.minute if index in minutes else numbers[lower[0]]).zfill(len(token))
        return _literal(token)

    return "".join(shown(index, token) for index, token in enumerate(tokens))
