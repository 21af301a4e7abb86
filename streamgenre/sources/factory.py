"""Opens a source of any type by its location."""

import os
import re
from typing import TYPE_CHECKING

from streamgenre.errors import SourceError
from streamgenre.sources import playlists
from streamgenre.sources.base import Items, SourceSettings, StallMonitor
from streamgenre.sources.decoding.decoder import Decoder
from streamgenre.sources.file import open_byte_stream, read_file, read_pipe, to_source_error
from streamgenre.sources.location import DEVICE_PREFIX, STDIN_LOCATION, is_url
from streamgenre.sources.reconnection import ReconnectState

if TYPE_CHECKING:
    from streamgenre.sources.resolver import Resolver

_SCHEMELESS_URL = re.compile(r"[^/]*(?:@[^/]+|:\d+|\w\.[a-z]{2,})/|www\.")


def may_be_live(location: str) -> bool:
    """Return whether `location` is a device, a URL or a saved playlist. A URL may still turn out to be a file."""
    if location.startswith(DEVICE_PREFIX) or is_url(location):
        return True
    if not os.path.isfile(location):
        return False
    try:
        with open(location, "rb") as file:
            return playlists.is_playlist(file.read(playlists.DETECTION_BYTES))
    except OSError:
        return False


def _create_resolver(
    settings: SourceSettings, monitor: StallMonitor, reconnect_state: ReconnectState | None
) -> "Resolver":
    from streamgenre.sources.resolver import Resolver  # Imported lazily: Requests slows start-up.

    return Resolver(settings, monitor, reconnect_state or ReconnectState())


def _read_path(
    path: str, settings: SourceSettings, monitor: StallMonitor, reconnect_state: ReconnectState | None
) -> Items:
    with open(path, "rb") as file:
        if not file.seekable():
            yield from read_pipe(file, Decoder(monitor))
        elif not (head := os.pread(file.fileno(), playlists.SNIFF_BYTES, 0)):
            raise SourceError("is empty")
        elif playlists.is_text(head):
            text = playlists.read_playlist_text(open_byte_stream(file))
            yield from _create_resolver(settings, monitor, reconnect_state).read_saved_playlist(text)
        else:
            yield from read_file(file, Decoder(monitor))


def open_source(
    location: str,
    settings: SourceSettings | None = None,
    monitor: StallMonitor | None = None,
    reconnect_state: ReconnectState | None = None,
) -> Items:
    """Yield the items of the source at `location`, in constant memory.

    Pass the same `reconnect_state` to every attempt at one source. A failure raises SourceError, whose message omits
    the location.
    """
    settings = settings or SourceSettings()
    monitor = monitor or StallMonitor(settings.stall_s)
    try:
        if location == STDIN_LOCATION:
            with open(0, "rb", closefd=False) as pipe:
                yield from read_pipe(pipe, Decoder(monitor))
        elif location.startswith(DEVICE_PREFIX):
            from streamgenre.sources.device import read_device

            pin = reconnect_state.pulse_pin if reconnect_state else None
            yield from read_device(location.removeprefix(DEVICE_PREFIX), monitor, pin)
        elif is_url(location):
            yield from _create_resolver(settings, monitor, reconnect_state).read_urls([location])
        else:
            yield from _read_path(location, settings, monitor, reconnect_state)
    except IsADirectoryError:
        raise SourceError("is a directory with no audio files") from None
    except OSError as error:
        lacks_scheme = isinstance(error, FileNotFoundError) and _SCHEMELESS_URL.match(location)
        hint = "; a stream URL must begin with http:// or https://" if lacks_scheme else ""
        raise SourceError(f"{to_source_error(error)}{hint}") from None
