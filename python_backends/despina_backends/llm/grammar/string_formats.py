"""The values of JSON Schema's `format` that a grammar enforces."""

from typing import Any

_FOURS = "(?:0[48]|[2468][048]|[13579][26])"
_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_FOURS}|{_FOURS}00)-02-29)"
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d{{1,9}})?(?:Z|[+-]{_CLOCK})"
_HEX = "[0-9a-fA-F]"
_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "email": r"[\w%'+-]+(?:\.[\w%'+-]+)*@(?:[a-zA-Z0-9]+(?:-[a-zA-Z0-9]+)*\.)+[a-zA-Z]{2,24}",
    "base64": "(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?",
    "fraction": r"-?\d+(?:/[1-9]\d*|\.\d+)?",
    **{f"uuid{v}": f"{_HEX}{{8}}-{_HEX}{{4}}-{v}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}" for v in range(1, 9)},
}
"""llguidance lacks these formats, or allows what parsers refuse: 29 February of any year, or a domain with no dot."""
JSON_FORMATS: dict[str, dict[str, Any]] = {
    **{name: {"format": name} for name in ("duration", "hostname", "ipv4", "ipv6", "uuid", "uri")},
    **{name: {"pattern": f"^{pattern}$"} for name, pattern in _PATTERNS.items()},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
}
"""Any other format is only an annotation, as JSON Schema has it."""

_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_GROUPS = [f"{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{0,{most - 1}}}" if most else "" for most in range(8)]
"""One to so many groups of an IPv6 address."""
_IPV6 = "|".join(
    [f"{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{7}}", *(f"(?:{_GROUPS[n]})?::(?:{_GROUPS[7 - n]})?" for n in range(8))]
)
_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_IN_URI = rf"[\w.~!$&'()*+,;=-]|%{_HEX}{{2}}"
_AUTHORITY = rf"(?:(?:{_IN_URI}|:)*@)?(?:(?:{_IN_URI})*|\[(?:{_IPV6})\])(?::\d*)?"
_PATH = rf"//{_AUTHORITY}(?:/(?:{_IN_URI}|[:@/])*)?|/?(?:(?:{_IN_URI}|[:@])(?:{_IN_URI}|[:@/])*)?"
_HOURS = r"T(?:\d+H(?:\d+M(?:\d+S)?)?|\d+M(?:\d+S)?|\d+S)"
BARE_PATTERNS = _PATTERNS | {
    "duration": rf"P(?:(?:\d+Y(?:\d+M(?:\d+D)?)?|\d+M(?:\d+D)?|\d+D)(?:{_HOURS})?|{_HOURS}|\d+W)",
    "hostname": rf"(?=.{{1,253}}$){_LABEL}(?:\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:(?:{_PATH})(?:\?(?:{_IN_URI}|[:@/?])*)?(?:#(?:{_IN_URI}|[:@/?])*)?",
}
"""Every format, for a string with no quotes: llguidance's own are only for JSON."""
