"""Reads the settings file, and combines it with the command line."""

import os
import tomllib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from streamgenre.errors import ConfigError
from streamgenre.genres import format_suggestion
from streamgenre.model import BUNDLED_MODEL_NAME
from streamgenre.pipeline.options import Options
from streamgenre.settings.schema import Config, CurveSettings
from streamgenre.settings.source_names import assign_source_names, parse_source_argument
from streamgenre.settings.validation import describe_syntax_error, describe_validation_error, validate_network_exposure
from streamgenre.sources.location import is_path

MAX_FILE_BYTES = 4 << 20


def read_settings(path: Path) -> Config:
    """Parse the TOML file at `path`. The checks that only a daemon needs are left to `load_config`."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ConfigError(f"{path}: larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    try:
        text = path.read_text(encoding="utf-8-sig")
        tables = tomllib.loads(text)
        config = msgspec.convert(tables, Config)
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path}: {describe_syntax_error(str(error), text)}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: {describe_validation_error(str(error))}") from None
    for name, quota_count in Counter(quota.name for quota in config.quotas).items():
        if quota_count > 1:
            raise ConfigError(f"{path}: two quotas are named {name!r}")
    if "dead_air_s" in tables:
        config = replace(config, analysis=replace(config.analysis, dead_air_s=config.dead_air_s))
    return _resolve_paths(path.absolute().parent, config)


def load_config(
    path: Path | None, source_arguments: Sequence[str], overrides: dict[str, Any], analysis_overrides: dict[str, Any]
) -> Config:
    """Return a daemon's validated settings.

    `source_arguments` are added to the sources of the file at `path`. `overrides` replace its top-level keys, and
    `analysis_overrides` the keys of its `[analysis]` table.
    """
    config = read_settings(path) if path else Config()
    sources = assign_source_names([*config.sources, *map(parse_source_argument, source_arguments)])
    options = Options(**asdict(config.analysis) | analysis_overrides)
    config = replace(config, sources=sources, analysis=options, **overrides)
    _validate_sources(config)
    _validate_alert_sources(config)
    validate_network_exposure(config)
    return config


def _resolve_paths(base_directory: Path, config: Config) -> Config:
    """Return `config` with `~` expanded and relative paths resolved against `base_directory`."""

    def resolve_path(path: str) -> str:
        return str(base_directory / os.path.expanduser(path))

    sources = tuple(
        replace(source, location=resolve_path(source.location)) if is_path(source.location) else source
        for source in config.sources
    )
    config = replace(config, sources=sources, state_dir=config.state_dir and resolve_path(config.state_dir))
    if config.model and config.model != BUNDLED_MODEL_NAME:
        config = replace(config, model=resolve_path(config.model))
    if curve := config.curve:
        config = replace(
            config, curve=CurveSettings(secret_key=resolve_path(curve.secret_key), clients=resolve_path(curve.clients))
        )
    if config.mqtt and config.mqtt.ca_file:
        config = replace(config, mqtt=replace(config.mqtt, ca_file=resolve_path(config.mqtt.ca_file)))
    return config


def _validate_sources(config: Config) -> None:
    for source in config.sources:
        try:
            source.create_source_settings()
        except ConfigError as error:
            raise ConfigError(f"{source.name}: {error}") from None


def _validate_alert_sources(config: Config) -> None:
    """Reject unknown source names, whose alerts would never be raised. A quota may name an imported source."""
    source_names = {source.name for source in config.sources}
    quota_source_names = source_names.union(*(quota.sources for quota in config.quotas))
    for table in config.alerts:
        valid_names = quota_source_names if "quota" in table.on else source_names
        for name in table.sources:
            if name not in valid_names:
                raise ConfigError(f"[[alerts]]: unknown source {name!r}{format_suggestion(name, valid_names)}")
