"""The settings, from TOML and the command line. docs/daemon.md describes each key."""

from streamgenre.settings.loading import load_config, read_settings
from streamgenre.settings.schema import RELOADABLE_KEYS, AlertSettings, Config, CurveSettings, MqttSettings, Source

__all__ = [
    "RELOADABLE_KEYS",
    "AlertSettings",
    "Config",
    "CurveSettings",
    "MqttSettings",
    "Source",
    "load_config",
    "read_settings",
]
