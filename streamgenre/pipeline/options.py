"""The analysis options that are not part of the model."""

import msgspec

from streamgenre.errors import ConfigError

MAX_SEGMENT_S = 3600


class Options(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Options for segmentation, silence and dead air. A value outside its range raises ConfigError.

    Args:
        max_segment_s: The length in seconds at which a segment is closed and the next begins, from 10 to 3600.
            Default: 600.
        fixed_segment_s: If set, every segment has this length in seconds, from 1 to 3600, and no boundaries are
            detected. It overrides `max_segment_s`. Default: None.
        window_s: The length in seconds of the audio that a window event describes, from 1 to 10. Default: None, which
            uses the model's.
        silence_db: The level in dBFS at or below which a second is silent, from -110 to 0. Default: -64.
        dead_air_s: The duration in seconds after which silence or an anomaly is dead air, from 1 to 3600. Default: 15.
    """

    max_segment_s: int = 600
    fixed_segment_s: int | None = None
    window_s: int | None = None
    silence_db: float = -64.0
    dead_air_s: int = 15

    def __post_init__(self) -> None:
        ranges = {
            "max_segment_s": (10, MAX_SEGMENT_S),
            "fixed_segment_s": (1, MAX_SEGMENT_S),
            "window_s": (1, 10),
            "silence_db": (-110, 0),
            "dead_air_s": (1, 3600),
        }
        for name, (minimum, maximum) in ranges.items():
            value = getattr(self, name)
            if value is not None and not minimum <= value <= maximum:
                raise ConfigError(f"{name} must be from {minimum} to {maximum}, not {value}")
