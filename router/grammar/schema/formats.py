"""The values of `format` that are enforced, as patterns. Any other is only a description."""

from functools import cache

from baton.router.grammar.schema.patterns import Group, parse

_HEX = "[0-9a-fA-F]"

_FOURS = "(?:0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = rf"(?:\d\d{_FOURS}|(?:00|{_FOURS})00)"
_MONTH_AND_DAY = (
    r"(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
)
_DATE = rf"(?:\d{{4}}-(?:{_MONTH_AND_DAY})|{_LEAP_YEAR}-02-29)"
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_FRACTION = r"(?:\.\d+)?"
_LEAP_SECOND = f"23:59:60{_FRACTION}(?:[zZ]|[+-]00:00)"
_TIME = rf"(?:{_CLOCK}:[0-5]\d{_FRACTION}(?:[zZ]|[+-]{_CLOCK})|{_LEAP_SECOND})"

# A duration may skip a unit and split a second, as ISO 8601 allows and pydantic writes.
_SECONDS = rf"\d+{_FRACTION}S"
_HOURS = rf"T(?:\d+H(?:\d+M)?(?:{_SECONDS})?|\d+M(?:{_SECONDS})?|{_SECONDS})"
_DAYS = r"(?:\d+Y(?:\d+M)?(?:\d+D)?|\d+M(?:\d+D)?|\d+D)"

_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_DOMAIN = rf"{_LABEL}(?:\.{_LABEL})*"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"


def _ipv6() -> str:
    """Of the eight groups, "::" stands for one or more, and IPv4's form for the last two."""
    group = f"{_HEX}{{1,4}}"
    last_two = f"(?:{group}:{group}|{_IPV4})"
    options = [f"(?:{group}:){{6}}{last_two}"]
    for after in range(8):
        left = f"(?:(?:{group}:){{0,{6 - after}}}{group})?" if after < 7 else ""
        right = f"(?:{group}:){{{after - 2}}}{last_two}" if after > 1 else group * after
        options.append(f"{left}::{right}")
    return f"(?:{'|'.join(options)})"


def _uri() -> str:
    def text(also: str) -> str:
        return rf"(?:[\w.~!$&'()*+,;={also}-]|%{_HEX}{{2}})"

    host = rf"(?:\[{_ipv6()}\]|{text('')}*)"
    with_host = rf"//(?:{text(':')}*@)?{host}(?::\d*)?(?:/{text(':@/')}*)?"
    without_host = f"/?(?:{text(':@')}{text(':@/')}*)?"
    query = f"{text(':@/?')}*"
    return rf"[a-zA-Z][a-zA-Z0-9+.-]*:(?:{with_host}|{without_host})(?:\?{query})?(?:#{query})?"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": rf"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|\d+W)",
    "email": rf"{_ATOM}(?:\.{_ATOM})*@(?:{_DOMAIN}|\[{_IPV4}\])",
    "hostname": _DOMAIN,
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uri": _uri(),
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
}


@cache
def format_pattern(name: str) -> Group:
    return parse(f"^{FORMATS[name]}$")
