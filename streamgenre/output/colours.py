"""The colour of each genre and kind, shared by the live page and all charts. Colour is never the only cue."""

import colorsys
import zlib

# The top-level hues are based on Paul Tol's and Okabe and Ito's colour-blind-safe palettes.
# A subgenre has a lighter or darker variant of its parent's colour.
COLOURS = {
    "rock": "#cc3311",
    "alternative": "#f28068",
    "hard rock": "#a04a2c",
    "metal": "#8f2438",
    "punk": "#e8325e",
    "pop": "#ee99aa",
    "electronic": "#33bbee",
    "dance": "#4fe3e0",
    "house": "#1b8a9c",
    "techno": "#2c5f80",
    "hip-hop": "#eecc66",
    "jazz": "#5a45c0",
    "classical": "#0077bb",
    "opera": "#4d7cfe",
    "folk": "#117733",
    "country": "#997700",
    "blues": "#7fa3d4",
    "soul": "#aa4499",
    "disco": "#ee77dd",
    "funk": "#a866ee",
    "reggae": "#bbcc33",
    "latin": "#ee8822",
    "world": "#44aa88",
    "ambient": "#aaddee",
    "music": "#c4aee0",
    "unsure": "#b3b58f",
    "speech": "#6b7280",
    "noise": "#a8a29e",
    "silence": "#d9dde3",
    "advert": "#ffd500",
    "jingle": "#3d3d3d",
    "dead_air": "#6e5440",
    "outage": "#ff2a2a",
}
HATCHED_KINDS = ("dead_air", "outage")
"""The kinds that are drawn with stripes, so that they cannot be mistaken for a genre."""

_LUMINANCE_WEIGHTS = (0.2126, 0.7152, 0.0722)
_LUMINANCE_THRESHOLD = 0.18


def get_colour(label: str) -> str:
    """Return the colour of `label` as #rrggbb. A label not in `COLOURS` gets a stable colour from its hash."""
    if label in COLOURS:
        return COLOURS[label]
    checksum = zlib.crc32(label.encode(errors="replace"))
    hue, saturation, lightness, _ = (byte / 255 for byte in checksum.to_bytes(4))
    channels = colorsys.hls_to_rgb(hue, 0.38 + 0.34 * lightness, 0.45 + 0.4 * saturation)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


def get_text_colour(background: str) -> str:
    """Return black or white, whichever has more contrast with the #rrggbb colour `background`."""
    channels = [(byte / 255) ** 2.2 for byte in bytes.fromhex(background.removeprefix("#"))]
    luminance = sum(weight * channel for weight, channel in zip(_LUMINANCE_WEIGHTS, channels, strict=True))
    return "#000000" if luminance > _LUMINANCE_THRESHOLD else "#ffffff"
