"""Supplies a stored segment's audio: an excerpt of it or of another play, or a few seconds of an imported file."""

import os
import sqlite3
import tempfile
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

from streamgenre.errors import SourceError
from streamgenre.excerpts import mulaw
from streamgenre.excerpts.names import AUDIO_SUFFIX, format_stem
from streamgenre.excerpts.store import EXCERPT_S, ExcerptStore
from streamgenre.history.excerpt_keys import iter_latest_plays, iter_plays, iter_track_excerpt_keys, list_excerpt_keys
from streamgenre.history.recordings import RecordedInterval, select_recordings
from streamgenre.history.schema import Span, open_transaction
from streamgenre.sources.file_identity import FileFingerprint


def _locate_excerpt(span: Span, recording: RecordedInterval, time: float) -> tuple[float, float]:
    """Return the file offset and the duration of an excerpt that is centred on `time` as far as both bounds allow."""
    start, end = max(span.start_time, recording.start_time), min(span.end_time, recording.end_time)
    duration_s = min(EXCERPT_S, end - start)
    return min(max(time - duration_s / 2, start), end - duration_s) - recording.file_start_time, duration_s


def _decode_excerpt(span: Span, recording: RecordedInterval, time: float) -> bytes:
    """Return the excerpt's mu-law codes, or no bytes if the file is missing, unreadable or has other content."""
    from streamgenre.sources.seeking import DecodedFile, read_interval  # Imported lazily: PyAV slows start-up.

    with suppress(SourceError, OSError, ValueError):
        fingerprint = FileFingerprint.decode_text(recording.fingerprint)
        if fingerprint.matches_file(recording.path):
            file = DecodedFile(recording.path, fingerprint.size_bytes, recording.file_duration_s)
            return mulaw.encode_mulaw(read_interval(file, *_locate_excerpt(span, recording, time)))
    return b""


class SegmentAudio:
    """Finds audio for the segments of a history. The files of `disabled_sources` are never read."""

    def __init__(self, state_dir: Path, disabled_sources: Collection[str] = ()) -> None:
        self._state_dir = state_dir
        self._disabled_sources = disabled_sources
        self._excerpts = ExcerptStore(state_dir)

    def _select_recordings(self, database: sqlite3.Connection, span: Span) -> list[RecordedInterval]:
        if span.id is None or span.source in self._disabled_sources:
            return []
        recordings = select_recordings(database, span.source, span.start_time, span.end_time)
        min_overlap_s = min(1.0, span.duration_s / 2)
        return [
            recording
            for recording in recordings
            if recording.playable
            and min(span.end_time, recording.end_time) - max(span.start_time, recording.start_time) >= min_overlap_s
            and os.path.isfile(recording.path)
        ]

    def _find_excerpt(self, database: sqlite3.Connection, span: Span) -> Path | None:
        if span.id is None:
            return None
        keys = iter_track_excerpt_keys(database, span)
        return next(filter(None, (self._excerpts.find_audio(*key) for key in keys)), None)

    def find_excerpts(self, spans: Sequence[Span]) -> list[Path | None]:
        """Return the path of a stored excerpt for each span, or None if neither it nor another play has one."""
        with open_transaction(self._state_dir) as database:
            return [self._find_excerpt(database, span) for span in spans]

    def list_playable(self, spans: Sequence[Span]) -> list[bool]:
        """Return whether each span has an excerpt or an imported file. The file's content is not verified."""
        has_excerpts = self._excerpts.has_audio()
        with open_transaction(self._state_dir) as database:
            has_files = database.execute("SELECT 1 FROM recordings WHERE playable").fetchone() is not None

            def has_audio(span: Span) -> bool:
                keys = list_excerpt_keys(database, span) if has_excerpts and span.id else []
                has_excerpt = any(self._excerpts.find_audio(*key) for key in keys)
                return has_excerpt or (has_files and bool(self._select_recordings(database, span)))

            @cache
            def has_track_audio(track_id: int) -> bool:
                return (has_excerpts or has_files) and any(map(has_audio, iter_latest_plays(database, track_id)))

            return [
                has_audio(span) or bool(span.id and span.track_id and has_track_audio(span.track_id)) for span in spans
            ]

    def _read_imported_codes(self, span: Span, time: float | None) -> bytes:
        """Decode from the file nearest to `time`, among those that a play of `span` crosses and that are unchanged."""
        with open_transaction(self._state_dir) as database:
            play = next((play for play in iter_plays(database, span) if self._select_recordings(database, play)), span)
            recordings = self._select_recordings(database, play)
        centre = (play.start_time + play.end_time) / 2 if time is None or play is not span else time
        recordings.sort(key=lambda recording: max(recording.start_time - centre, centre - recording.end_time))
        return next(filter(None, (_decode_excerpt(play, recording, centre) for recording in recordings)), b"")

    def _store_excerpt(self, span: Span, codes: bytes) -> None:
        """Store `codes` for `span`, unless its only key is that of another part of its former segment."""
        with open_transaction(self._state_dir) as database:
            keys = list_excerpt_keys(database, span)
        if keys:
            with suppress(OSError):
                self._excerpts.add_audio(*keys[0], codes)

    def read_wav(self, span: Span, time: float | None = None) -> bytes | None:
        """Return a WAV file of `span`, or None. Audio from an imported file is centred on the Unix time `time`."""
        if path := self.find_excerpts([span])[0]:
            with suppress(OSError):
                return path.read_bytes()
        codes = self._read_imported_codes(span, time)
        return mulaw.build_mulaw_wav(codes) if codes else None

    def export_wavs(self, spans: Sequence[Span], times: Sequence[float | None] | None = None) -> list[Path | None]:
        """Return the path of a WAV file for each span, or None if it has no audio.

        Audio from imported files is added to the excerpts. What does not fit there goes to a temporary directory.
        """
        span_times = list(zip(spans, times or [None] * len(spans), strict=True))
        unavailable_spans = set()
        for span, time in sorted(span_times, key=lambda pair: pair[0][:2]):  # In file order, for the seek table cache.
            if self.find_excerpts([span])[0]:
                continue
            if codes := self._read_imported_codes(span, time):
                self._store_excerpt(span, codes)
            else:
                unavailable_spans.add(span)
        return [
            None if span in unavailable_spans else path or self._write_temporary_wav(span, time)
            for (span, time), path in zip(span_times, self.find_excerpts(spans), strict=True)
        ]

    @cached_property
    def _temporary_directory(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="streamgenre-"))

    def _write_temporary_wav(self, span: Span, time: float | None) -> Path | None:
        if (content := self.read_wav(span, time)) is None:
            return None
        path = self._temporary_directory / f"{format_stem(span.source, span.start_time)}{AUDIO_SUFFIX}"
        path.write_bytes(content)
        return path
