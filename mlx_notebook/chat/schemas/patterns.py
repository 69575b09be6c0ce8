"""Regular expressions for values that JSON holds as strings. None of them has anchors."""

import re
from decimal import Decimal

_YEAR = "([0-9]{3}[1-9]|[0-9]{2}[1-9]0|[0-9][1-9]00|[1-9]000)"
_MULTIPLE_OF_4 = "(0[48]|[2468][048]|[13579][26])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)-02-29)"
NAIVE_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?"
OFFSET = "([zZ]|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
INTEGER = "-?(0|[1-9][0-9]*)"
DECIMAL = rf"{INTEGER}(\.[0-9]+)?"
_NOTHING = r"[^\s\S]"

_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX, _BASE64 = "[0-9a-fA-F]", "[A-Za-z0-9+/]"
# These formats are unknown to llguidance, or it allows values that do not exist, such as 29 February 2023.
FORMATS = {
    "date": DATE,
    "time": NAIVE_TIME + OFFSET,
    "date-time": f"{DATE}[tT]{NAIVE_TIME}{OFFSET}",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    **{
        f"uuid{version}": f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
        for version in range(1, 9)
    },
    "base64": f"({_BASE64}{{4}})*({_BASE64}[AQgw]==|{_BASE64}{{2}}[AEIMQUYcgkosw048]=)?",
    "fraction": rf"{INTEGER}(/[1-9][0-9]*|\.[0-9]+)?",
    "ipv4interface": rf"{_OCTET}(\.{_OCTET}){{3}}(/(3[0-2]|[12]?[0-9]))?",
}


def anchored(pattern: str) -> str:
    return f"^({pattern})$"


def range_pattern(bound: str, above: bool, inclusive: bool) -> str:
    """Matches what sorts above or below `bound`, among texts that have its digits in the same places.

    The bound is a date, a time or a number with no sign. Digits after its point may be missing from a text, and a text
    may go on past the bound's end: the start of a datetime can be compared with a date.
    """
    whole, point, fraction = bound.partition(".")
    alternatives = []
    for at, digit in enumerate(bound):
        if digit.isdigit():
            same = re.escape(bound[:at]).replace(r"\-", "-")
            rest = re.sub("[0-9]", "[0-9]", whole[at + 1 :]) + "([^0-9].*)?" if at < len(whole) else ".*"
            if digit != ("9" if above else "0"):
                others = f"[{int(digit) + 1}-9]" if above else f"[0-{int(digit) - 1}]"
                alternatives.append(same + others + rest)
            if not above and at > len(whole) and bound[at:].strip("0"):
                alternatives.append(same.removesuffix(r"\."))
    same = whole + (rf"\.{fraction}" if point else "")
    if above:
        alternatives.append(same + ("0*[1-9].*" if point else r"\.0*[1-9].*"))
    if inclusive:
        alternatives.append(same + ("0*" if point else r"(\.0+|[^0-9.].*)?"))
    return "|".join(alternatives) or _NOTHING


def decimal_compared(bound: Decimal, above: bool, inclusive: bool) -> str:
    """Matches those texts of `DECIMAL` whose value is above or below the bound."""
    size = f"{bound.copy_abs():f}"
    size = size.rstrip("0").rstrip(".") if "." in size else size
    digits = len(size.partition(".")[0])
    larger = f"[0-9]{{{digits + 1}}}.*|{range_pattern(size, True, inclusive)}"
    smaller = range_pattern(size, False, inclusive) + (rf"|[0-9]{{1,{digits - 1}}}(\..*)?" if digits > 1 else "")
    if above:
        return larger if bound >= 0 else f"[0-9].*|-({smaller})"
    return f"-.*|{smaller}" if bound > 0 else f"-({larger})" + (r"|0(\.0+)?" if inclusive and not bound else "")
