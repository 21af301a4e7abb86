"""Redacts, escapes and formats text from users and servers for display."""

import re

_URL_WITH_PASSWORD = re.compile(
    r"(?<=://)[^/?\s:\[]*:(?:(?:(?!\s\S*://).)*@\S+|\S*@)"
    r"""|(?<![^\s/'"(=])[^\s/:'"(=\[]*:(?!//)[^ ]*@\S+""",
    re.DOTALL,
)
"""Text that may be `user:password@host...`. After a scheme, the password may contain spaces."""
_USER_NAME = re.compile(r"""(?<=://)[^/?\s]*@|(?<![^\s'"(=])[^\s/:@'"(=]+@(?=[\w.-]+(?::\d|/))""")
_SERVER = re.compile(r"""(?P<host>\[[\w:.%]+\]|[\w.%~*-]+)(?P<port>:\d+)?(?=[/?#;]|[:,)'"]*(?:\s|$))""")
_UNAMBIGUOUS_HOST = re.compile(r"localhost|\d+(?:\.\d+){3}")
_AT_SIGN_BEFORE_HOST = re.compile(r"@(?!\s|\d+(?![\w.:-]))")
"""A number is no host name. Akamai's paths contain one, as in `/live_1@12345/`."""
_QUERY_START = re.compile(r"\?[^\s=@]*=|\Z")
_PARAMETERS = re.compile(
    r"""(://[^\s?;#&]*(?=&\w+=)|://(?:[^\s?;#]|;(?!\w+=))*(?=[?#])|(?:\w:\d+|\w\.[a-z]{2,})/[^\s?;#]*(?=\?)|(?=\?\S*=|;\w+=))"""
    r"""([?;#&]\S*?)(?=[:,)'"]*(?:\s|$))"""
)
_PARAMETER = re.compile(r"([?;#&])([\w.\[\]-]{1,40}=(?!=|&|$))?[^&]+")
_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def _redact_parameters(match: re.Match[str]) -> str:
    return match[1] + _PARAMETER.sub(r"\1\2***", match[2])


def _remove_userinfo(url: str) -> str:
    """Return `url`, which has no scheme, from its host onwards.

    An unescaped password may contain any delimiter, so `a:1/b@c` is ambiguous. The parse with a password is
    preferred. If the @ may instead be part of a query value, either parse could expose a secret: return `***`.
    """
    offsets = [0, *(match.end() for match in re.finditer("@", url))]
    for offset in offsets:
        if not (server := _SERVER.match(url, offset)):
            continue
        has_password = ":" in url[:offset]
        is_qualified = "." in server["host"] or server["host"] == "localhost"
        remainder = url[server.end() :]
        if not has_password and server["port"]:
            if _UNAMBIGUOUS_HOST.fullmatch(server["host"]):
                return url[offset:]
            if is_qualified:
                remainder = remainder.partition(" ")[0]
        path = _QUERY_START.split(remainder)[0]
        if "@" in path if has_password else _AT_SIGN_BEFORE_HOST.search(path):
            continue
        query = remainder[len(path) :]
        for at_sign in re.finditer("@", query):
            other_server = _SERVER.match(query, at_sign.end())
            if other_server and (not is_qualified or other_server["port"] or query.startswith("/", other_server.end())):
                return "***"
        return url[offset:]
    return url[offsets[-1] :]


def redact_urls(text: str) -> str:
    """Remove the userinfo and every query value from the URLs in `text`, with or without a scheme."""
    if "@" in text:
        offset = 0
        while match := _URL_WITH_PASSWORD.search(text, offset):
            text = text[: match.start()] + _remove_userinfo(match[0]) + text[match.end() :]
            offset = match.start() + 1
        text = _USER_NAME.sub("", text)
    return _PARAMETERS.sub(_redact_parameters, text)


def replace_surrogates(text: str) -> str:
    """Replace the lone surrogates that stand for undecodable bytes in file names."""
    return text.encode("utf-8", "replace").decode()


def to_printable(text: str) -> str:
    """Return `text` as one line, with control characters replaced so that it cannot inject terminal escapes."""
    if text.isprintable():
        return text
    return _CONTROL_CHARACTER.sub(lambda match: " " if match[0].isspace() else "\ufffd", text)


def escape_spreadsheet_cell(value: object) -> object:
    """Prefix `value` with an apostrophe if it is text that a spreadsheet would evaluate as a formula."""
    if not isinstance(value, str):
        return value
    text = to_printable(value)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def format_duration(seconds: float) -> str:
    """Format `seconds` as M:SS or H:MM:SS."""
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute}:{second:02}"


def split_title(title: str) -> tuple[str, str]:
    """Return the artist and the song in a title such as "Artist - Song". Without a dash, the artist is ""."""
    *artist, song = re.split(r" [-\u2013\u2014] ", title, maxsplit=1)
    return "".join(artist), song
