"""Parses the start time in a recording's path with a strftime pattern."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from streamgenre.errors import ConfigError, DataError
from streamgenre.importer.filenames import (
    check_unparsed_digits,
    is_range_end,
    normalize_path_text,
    remove_range_end,
    strip_extension,
)
from streamgenre.importer.parsed_time import UTC_OFFSET_PATTERN, ParsedTime

_SHORTHANDS = {"F": "%Y-%m-%d", "T": "%H:%M:%S", "R": "%H:%M", "e": "%d", "k": "%H", "l": "%I", "h": "%b", "P": "%p"}
_TWO_DIGIT_CODES = "mdHIMS"
_FIELD_REGEXES = {
    "Y": r"\d{4}",
    "y": r"\d\d",
    "j": r"\d{3}",
    "f": r"\d{1,6}",
    "s": r"\d{9,10}",
    "z": f"Z|{UTC_OFFSET_PATTERN}",
    "Z": "[a-z]{1,5}",
    "p": "[ap]m",
    "a": "[a-z]{3}",
    "b": "[a-z]{3}",
    "A": "[a-z]{3,6}day",
    "B": "jan[a-z]*|feb[a-z]*|march|april|may|ju[nl][ey]|august|[sond][a-z]+ber",
}
_MAX_WILDCARD_COUNT = 3


def _is_same_recording(start: datetime, other: datetime) -> bool:
    """Return whether `other` equals `start` or can be the end of its recording, which may be given without a date."""
    if other.date() == start.date():
        return is_range_end(start, other.hour, other.minute)
    return other > start


class FilenamePattern:
    """A pattern such as `%d.%m.%Y %H-%M`. It matches any part of a file name, and with slashes its directories too.

    `strptime` alone would require the whole name, reject a repeated field, and accept 2026111 as a date.
    """

    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        expanded_pattern = re.sub(r"%[-_0#]?(.)", lambda code: _SHORTHANDS.get(code[1], f"%{code[1]}"), pattern)
        tokens = re.findall(r"%.?|[^%]", expanded_pattern)
        self._codes = [token[1:] for token in tokens if token.startswith("%") and token != "%%"]
        self._validate_pattern()
        parts = [self._token_to_regex(tokens, index) for index in range(len(tokens))]
        self._first_match_regex = re.compile(rf"(?<!\d){''.join(parts)}(?!\d)", re.IGNORECASE)
        greedy_parts = ["[^/]*" if token == "*" else part for token, part in zip(tokens, parts, strict=True)]
        self._last_match_regex = re.compile(rf"[^/]*(?<!\d){''.join(greedy_parts)}(?!\d)", re.IGNORECASE)

    def _validate_pattern(self) -> None:
        codes = set(self._codes)
        if unknown_codes := codes - {*_FIELD_REGEXES, *_TWO_DIGIT_CODES}:
            raise ConfigError(f"--pattern: %{min(unknown_codes)} is not a date or time code such as %Y, %m or %H")
        has_day = "j" in codes or ("d" in codes and codes & set("mbB"))
        if not ("s" in codes or (codes & set("Yy") and has_day)):
            raise ConfigError("--pattern needs a year, a month and a day, as in %Y-%m-%d_%H-%M")
        if "I" in codes and "p" not in codes:
            raise ConfigError("--pattern: %I is an hour from 1 to 12, so it needs %p; %H is one from 0 to 23")
        if "p" in codes and "I" not in codes:
            raise ConfigError("--pattern: %p requires %I, the hour from 1 to 12")
        if "s" not in codes and (("S" in codes and "M" not in codes) or ("M" in codes and not codes & set("HI"))):
            raise ConfigError("--pattern: %S needs %M, and %M needs the hour, %H or %I")
        if self._pattern.count("*") > _MAX_WILDCARD_COUNT:
            raise ConfigError(f"--pattern may have at most {_MAX_WILDCARD_COUNT} wildcards")

    @staticmethod
    def _token_to_regex(tokens: list[str], index: int) -> str:
        token = tokens[index]
        if token == "*":
            return "[^/]*?"
        if token == "%%" or not token.startswith("%"):
            return re.escape(token[0])
        if token[1] in _FIELD_REGEXES:
            return f"({_FIELD_REGEXES[token[1]]})"
        neighbours = tokens[max(index - 1, 0) : index] + tokens[index + 1 : index + 2]
        touches_digits = any(re.fullmatch(rf"%[Yyjfs{_TWO_DIGIT_CODES}]|\d", neighbour) for neighbour in neighbours)
        if touches_digits and token[1] in "HI" and tokens[index - 1 : index] == ["*"]:
            return r"(?<!\d)(\d\d)"  # Otherwise *%H%M would match the end of 070015.
        return r"(\d\d)" if touches_digits else r" ?(?<!\d)(\d\d?)(?!\d)"

    def parse_time(self, path: Path) -> ParsedTime:
        """Return the time in `path`. Raise DataError if the pattern does not match, or matches ambiguously."""
        text = normalize_path_text(path, self._pattern.count("/"))
        match = self._first_match_regex.search(text)
        if not match:
            raise DataError(f"the name does not match the pattern {self._pattern}")
        parsed_time = self._parse_match(match)
        if (other := self._parse_last_match(text)) and not _is_same_recording(parsed_time.local_time, other.local_time):
            raise DataError(
                f"the pattern {self._pattern} matches both {parsed_time.local_time} and {other.local_time}; "
                "make it more specific"
            )
        if parsed_time.precision_s > 1:
            prefix = "" if self._pattern.startswith("*") else text[: match.start()]
            suffix = "" if self._pattern.endswith("*") else strip_extension(text)[match.end() :]
            check_unparsed_digits(
                parsed_time, prefix, remove_range_end(suffix, parsed_time.local_time), "p" in self._codes
            )
        return parsed_time

    def _parse_last_match(self, text: str) -> ParsedTime | None:
        with suppress(DataError):
            if match := self._last_match_regex.match(text):
                return self._parse_match(match)
        return None

    def _collect_fields(self, match: re.Match[str]) -> dict[str, str]:
        """Return each code's value. A name overrides its directory, which may be for a day that starts at dawn."""
        fields: dict[str, str] = {}
        depths: dict[str, int] = {}
        for group, (code, value) in enumerate(zip(self._codes, match.groups(), strict=True), 1):
            depth = match.string.count("/", 0, match.start(group))
            if depths.get(code) == depth and fields[code].lstrip("0") != value.lstrip("0"):
                raise DataError(
                    f"%{code} matches both {fields[code]} and {value}; "
                    "in --pattern, use * for text that is not the start time"
                )
            fields[code], depths[code] = value, depth
        return fields

    def _parse_match(self, match: re.Match[str]) -> ParsedTime:
        fields = self._collect_fields(match)
        if "s" in fields:
            return ParsedTime(datetime.fromtimestamp(int(fields["s"]), UTC).replace(tzinfo=None), "UTC")
        offset, abbreviation = fields.pop("z", ""), fields.pop("Z", "")
        try:
            local_time = datetime.strptime(" ".join(fields.values()), " ".join(f"%{code}" for code in fields))
        except ValueError:
            raise DataError(f"{match[0]} is not a valid time for the pattern {self._pattern}") from None
        precision_s = 1 if "S" in fields else 60 if "M" in fields else 3600 if fields.keys() & set("HI") else 86400
        return ParsedTime(local_time, offset or abbreviation, precision_s)
