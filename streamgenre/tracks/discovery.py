"""Makes tracks of unrecognized audio that has repeated, unless it is a rebroadcast or a simulcast."""

import numpy as np

from streamgenre.dsp.fingerprint import FRAME_RATE
from streamgenre.tracks.alignment import MAX_HOLE_FRAMES, Match
from streamgenre.tracks.content import is_distinctive
from streamgenre.tracks.editing import SIMULTANEOUS_S
from streamgenre.tracks.index import TrackIndex
from streamgenre.tracks.records import MAX_SHORT_S, Discovery, Play
from streamgenre.tracks.schema import HASH_RATE, STRIDE
from streamgenre.tracks.spans import Origin
from streamgenre.tracks.timeline import MAX_SONG_FRAMES, MIN_SONG_FRAMES, Timeline

MIN_REBROADCAST_MUSIC_FRAMES = 20 * FRAME_RATE


class TrackDiscoverer:
    """Processes one run's matches of unrecognized audio, in frames of the run, in an open transaction."""

    def __init__(self, index: TrackIndex, timeline: Timeline) -> None:
        self._index = index
        self._timeline = timeline
        self._last_rebroadcast: tuple[int, int, int] | None = None
        """The ID of the run that was repeated, this run's lag behind it, and the repetition's end in this run."""

    def discover_tracks(self, match: Match, follows_same_song: bool) -> list[tuple[int, int, int]]:
        """Return the ID, start and end of each new track: `match` itself, or its music if it is a programme.

        `follows_same_song` means that the same song came before both airings.
        """
        if match.duration_s <= MAX_SHORT_S and not self._is_rebroadcast(match, follows_same_song):
            return [(self._discover_track(match, match.start, match.end), match.start, match.end)]
        timeline = self._timeline
        self._last_rebroadcast = match.track_id, match.end - match.reference_end, match.end
        is_simulcast = self._is_simulcast(match)
        min_frames = MIN_SONG_FRAMES if is_simulcast else MIN_REBROADCAST_MUSIC_FRAMES
        tracks = []
        for section in timeline.sections:
            start, end = max(section.start, match.start), min(section.end, match.end)
            fingerprints = timeline.fingerprints[start - timeline.cursor : end - timeline.cursor]
            is_mislabelled_song = section.is_noise and not is_simulcast and end - start > MIN_SONG_FRAMES
            if (section.is_music or is_mislabelled_song) and end - start >= min_frames and is_distinctive(fingerprints):
                tracks.append((self._discover_track(match, start, end), start, end))
        return tracks

    def _get_origin(self, match: Match, index: int) -> Origin:
        origin = self._index.spans.find_origin(int(match.reference.addresses[index]))
        assert origin  # Only tracks lose their origin.
        return origin

    def _is_simulcast(self, match: Match) -> bool:
        delay_s = self._timeline.to_timestamp(match.start) - self._get_origin(match, match.first).time
        return match.track_id != self._timeline.run_id and abs(delay_s) <= SIMULTANEOUS_S

    def _is_rebroadcast(self, match: Match, follows_same_song: bool) -> bool:
        """Return whether a short repetition is part of a longer one, such as a link between two repeated songs."""
        if self._last_rebroadcast:
            run_id, lag, end = self._last_rebroadcast
            is_same_lag = run_id == match.track_id and abs(match.start - match.reference_start - lag) <= FRAME_RATE
            if is_same_lag and match.start - end <= MAX_SONG_FRAMES:
                return True
        remaining = np.diff(match.reference.frames[match.last :][: 3 * HASH_RATE])
        is_stored_end = len(remaining) < 3 * HASH_RATE - 1 or remaining.max() > MAX_HOLE_FRAMES
        is_music = self._timeline.is_mostly_music(match.start, match.end)
        is_link = follows_same_song and not is_music
        return bool(is_stored_end) and (is_link or self._is_simulcast(match))

    def _discover_track(self, match: Match, start: int, end: int) -> int:
        """Make a track of the unrecognized audio that the frames `start` to `end` repeat, and return its ID."""
        frames = match.reference.frames
        bounds = [match.line.to_reference_frame(frame) - STRIDE // 2 for frame in (start, end)]
        first, last = np.clip(frames.searchsorted(bounds) - [0, 1], match.first, match.last).tolist()
        origin, last_origin = self._get_origin(match, first), self._get_origin(match, last)
        track_id = self._index.insert_track(2)
        self._index.spans.move_frames(
            match.track_id, int(frames[first]), int(frames[last]) + 1, track_id, -int(frames[first])
        )
        revision = self._index.get_last_revision() + 1
        first_play = Play(
            track_id, origin.source, origin.time, last_origin.time + 1 / HASH_RATE, 0.0, revision=revision
        )
        self._index.log_revision(Discovery(first_play))
        return track_id
