"""The settings of an import, merged from the command line and the settings file."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from streamgenre.errors import ConfigError
from streamgenre.files import resolve_state_dir
from streamgenre.pipeline.options import Options
from streamgenre.settings import Config, Source, read_settings
from streamgenre.settings.source_names import assign_source_names


@dataclass(frozen=True)
class ImportSettings:
    """How one source's recordings are labelled, and where the results are stored."""

    source: str
    state_dir: Path
    model_path: Path | None
    options: Options
    save_excerpts: bool = True
    recognize_tracks: bool = True
    excerpts_mb: float | None = None
    """None keeps the size limit that the daemon last used in `state_dir`."""
    retention_days: float | None = None


def load_import_settings(
    source_name: str,
    config_path: Path | None,
    state_dir: Path | None,
    model_path: Path | None,
    option_overrides: Mapping[str, Any],
) -> ImportSettings:
    """Merge the settings. The arguments override the source's keys, which override the file's top-level keys."""
    if not source_name.strip() or "/" in source_name:
        raise ConfigError(f"invalid source name {source_name!r}; the name comes first, as in: import fm recordings/")
    default_source = Source(name=source_name, location="-")
    assign_source_names([default_source])  # Validates the name as the daemon does.
    config = read_settings(config_path) if config_path else Config()
    source = next((source for source in config.sources if source.name == source_name), default_source)
    return ImportSettings(
        source=source_name,
        state_dir=resolve_state_dir(state_dir, config.state_dir),
        model_path=model_path or (Path(config.model) if config.model else None),
        options=replace(config.get_source_options(source), **option_overrides),
        save_excerpts=source.excerpts is not False,
        recognize_tracks=source.tracks is not False,
        excerpts_mb=config.excerpts_mb if config_path else None,
        retention_days=config.retention_days,
    )
