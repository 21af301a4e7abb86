"""Validates settings, and describes errors without quoting a line that may hold a secret."""

import re
import unicodedata
from typing import get_args

import msgspec

from streamgenre.errors import ConfigError
from streamgenre.events import AlertRule
from streamgenre.genres import format_suggestion
from streamgenre.network import is_loopback, split_host_port
from streamgenre.pipeline.options import Options
from streamgenre.settings.schema import AlertSettings, Config, CurveSettings, MqttSettings, Quota, Source

MIN_TOKEN_LENGTH = 16
_TOKEN_PATTERN = re.compile(rf"[\w.~-]{{{MIN_TOKEN_LENGTH},}}", re.ASCII)
_TABLE_TYPES: dict[str, type[msgspec.Struct]] = {
    "sources": Source,
    "analysis": Options,
    "curve": CurveSettings,
    "alerts": AlertSettings,
    "quotas": Quota,
    "mqtt": MqttSettings,
}


def validate_network_exposure(config: Config) -> None:
    """Raise ConfigError for a non-loopback address that has neither authentication nor a `public_*` key."""
    for endpoint in filter(None, [config.bind, config.replay_bind]):
        if not (_is_local_endpoint(endpoint) or config.curve or config.public_events):
            raise ConfigError(f"{endpoint} is not loopback; set [curve] keys, or public_events = true (--public)")
    if config.http_token is not None and not _TOKEN_PATTERN.fullmatch(config.http_token):
        raise ConfigError(f"http_token must be at least {MIN_TOKEN_LENGTH} letters, digits or . _ ~ -")
    if config.http != "off":
        host, _ = split_host_port(config.http)
        if not (is_loopback(host) or config.http_token or config.public_http):
            raise ConfigError(f"{config.http} is not loopback; set http_token, or public_http = true (--public)")


def _is_local_endpoint(endpoint: str) -> bool:
    if endpoint.startswith("ipc://"):
        return True
    if not endpoint.startswith("tcp://"):
        raise ConfigError(f"{endpoint!r} is not an endpoint such as tcp://127.0.0.1:5556 or ipc:///path")
    host, _ = split_host_port(endpoint.removeprefix("tcp://"))
    return is_loopback(host)


def describe_syntax_error(error: str, text: str) -> str:
    """Add a hint to the TOML `error` if `text` has a pasted no-break space, curly quote or code fence there."""
    position = re.search(r"line (\d+), column (\d+)", error)
    if not position:
        return error
    line = text.split("\n")[int(position[1]) - 1]
    remainder = line[int(position[2]) - 1 :]
    if remainder.startswith("```"):
        return f"{error}: delete this line of backticks"
    if remainder and not remainder[0].isascii():
        return f"{error}: retype the {unicodedata.name(remainder[0], 'character').lower()} there"
    return error


def describe_validation_error(error: str) -> str:
    """Translate a msgspec validation `error` into TOML terms, with a hint where one applies."""
    reason, _, key_path = error.partition(" - at ")
    if unknown_key_match := re.fullmatch("Object contains unknown field `(.*)`", reason, re.DOTALL):
        key = unknown_key_match[1]
        if key_path and key in Config.__struct_fields__:
            reason = f"unknown key `{key}` here; move it above the first [table]"
        else:
            table = _TABLE_TYPES.get(re.sub(r"\[.*|[`$.]", "", key_path), Config)
            reason = f"unknown key `{key}`{format_suggestion(key, table.__struct_fields__)}"
    elif reason.startswith("Invalid enum value") and ".on[" in key_path:
        reason = f"{reason.removeprefix('Invalid enum value ')} is not one of {', '.join(get_args(AlertRule))}"
    elif reason == "Expected `array`, got `object`":
        reason = "this table can be repeated, so its header needs [[double brackets]]"
    elif reason == "Expected `array`, got `str`":
        reason = 'expected an array, such as ["one", "two"]'
    elif re.fullmatch(r"Expected `(int|float|bool)( \| null)?`, got `str`", reason):
        reason = "expected a number or boolean, with no quotes and no unit"
    reason = reason.replace("Object missing required field", "missing key")
    return f"{key_path.replace('`$.', '`')}: {reason}" if key_path else reason
