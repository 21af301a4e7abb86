"""Divides a run's audio into plays of tracks, learning the songs and discovering the short items that are new."""

import numpy as np

from streamgenre.dsp.fingerprint import FRAME_RATE, HASH
from streamgenre.tracks.alignment import Match
from streamgenre.tracks.content import is_distinctive
from streamgenre.tracks.discovery import TrackDiscoverer
from streamgenre.tracks.editing import Side, add_cut, clear_cuts, observe_cut
from streamgenre.tracks.index import TrackIndex
from streamgenre.tracks.records import Play
from streamgenre.tracks.schema import HASH_RATE, STRIDE
from streamgenre.tracks.selection import LOOKAHEAD_FRAMES, SLICE_FRAMES, MatchSelector
from streamgenre.tracks.sequence import MAX_GAP_FRAMES, Part, PartSequence
from streamgenre.tracks.spans import Origin
from streamgenre.tracks.timeline import MAX_SONG_FRAMES, MIN_SONG_FRAMES, Section, Timeline

MIN_GROWTH_FRAMES = 20 * FRAME_RATE
MIN_STORED_FRAMES = 2 * FRAME_RATE
ONGOING_FRAMES = 4 * FRAME_RATE
MAX_INTERRUPTION_FRAMES = 30 * FRAME_RATE


class TrackLearner:
    """Consumes a timeline. Frames count from the run's start, once `_process_match` has converted a match."""

    def __init__(self, index: TrackIndex, timeline: Timeline) -> None:
        self._index = index
        self._timeline = timeline
        self._sequence = PartSequence(index, timeline)
        self._selector = MatchSelector(index, timeline)
        self._discoverer = TrackDiscoverer(index, timeline)
        self._plays: list[Play] = []
        self._last_play: tuple[int, int, int] | None = None
        """The last play's track ID, its end in the run, and its end on the track's timeline."""
        self._song_end = -MAX_SONG_FRAMES

    def process_next(self, horizon: int, is_forced: bool) -> list[Play] | None:
        """Process the next match or slice before `horizon` in the open transaction, and return its plays.

        Return None if more audio is needed, which `is_forced` rules out.
        """
        timeline = self._timeline
        self._plays = []
        song = next((song for song in self._get_songs() if song.start <= timeline.cursor < song.end), None)
        if song:
            stop = min(song.end, timeline.end)
        else:
            song_starts = [song.start for song in self._get_songs() if song.start > timeline.cursor]
            limit = timeline.end if is_forced else timeline.end - LOOKAHEAD_FRAMES
            stop = min(timeline.cursor + SLICE_FRAMES, *(song_starts or [horizon, limit]))
        if stop <= timeline.cursor:
            return None
        match = self._selector.find_first_match(stop - timeline.cursor)
        if not match:
            self._learn_unknown(stop, song)
        elif is_forced or not self._is_ongoing(match):
            self._process_match(match, song)
        else:
            return None
        return self._plays

    def close(self) -> None:
        self._sequence.end_chain()

    def _get_songs(self) -> list[Section]:
        sections = self._timeline.sections
        return [section for section in sections if section.is_music and section.end - section.start > MIN_SONG_FRAMES]

    def _is_ongoing(self, match: Match) -> bool:
        timeline = self._timeline
        end = timeline.cursor + match.end
        if match.track_id < 0 and end > timeline.closed_end + LOOKAHEAD_FRAMES:
            return True
        return end > timeline.end - ONGOING_FRAMES and match.last < len(match.reference.frames) - 1

    def _process_match(self, match: Match, song: Section | None) -> None:
        timeline = self._timeline
        start, end = timeline.cursor + match.start, timeline.cursor + match.end
        line = match.line._replace(intercept=match.line.intercept + timeline.cursor)
        match = match._replace(line=line, start=start, end=end)
        if self._can_grow(match, start, "start", start - timeline.cursor):
            match = self._grow_track(match, timeline.cursor, start)
        else:
            self._learn_unknown(start, song)
        section_end = next((section.end for section in timeline.sections if section.end > end), end)
        addresses = match.reference.addresses
        part = Part(match.start, end, int(addresses[match.first]), int(addresses[match.last]))
        is_repeated_sequence = self._sequence.add_part(part)
        if match.track_id < 0:
            follows_same_song = is_repeated_sequence and start - self._song_end <= MAX_GAP_FRAMES
            for track_id, play_start, play_end in self._discoverer.discover_tracks(match, follows_same_song):
                self._add_play(track_id, play_start, play_end, 0)
            timeline.advance_cursor(end)
            return
        timeline.advance_cursor(end)
        section_end = min(section_end, timeline.end)
        if self._can_grow(match, end, "end", section_end - end):
            next_match = self._selector.find_first_match(section_end - end)
            growth_end = end + next_match.start if next_match else section_end
            if growth_end - end >= MIN_GROWTH_FRAMES:
                match = self._grow_track(match, end, growth_end)
                timeline.advance_cursor(growth_end)
        self._report_match(match)

    def _can_grow(self, match: Match, frame: int, side: Side, frame_count: int) -> bool:
        """Return whether `match` reaches its track's edge at `frame`, while the same music segment continues."""
        frames = match.reference.frames
        edge_distance = match.first if side == "start" else len(frames) - 1 - match.last
        if (
            frame_count < MIN_GROWTH_FRAMES
            or edge_distance > 2 * HASH_RATE
            or not self._timeline.is_inside_music(frame)
        ):
            return False
        track = self._index.get_track(match.track_id)
        if not track or track.is_library or STRIDE * len(frames) + frame_count > MAX_SONG_FRAMES:
            return False
        return track.play_count <= 2 and not track.is_short

    def _grow_track(self, match: Match, start: int, end: int) -> Match:
        """Add the frames `start` to `end`, which adjoin `match`, to its track. Return the extended match."""
        timeline, line = self._timeline, match.line
        is_before = start < match.start
        edge_frame = int(match.reference.frames[0 if is_before else -1])
        if is_before:
            frames = np.arange(edge_frame - STRIDE, line.to_reference_frame(start), -STRIDE)[::-1]
        else:
            frames = np.arange(edge_frame + STRIDE, line.to_reference_frame(end), STRIDE)
        run_frames = line.to_query_frames(frames)
        hashes = timeline.fingerprints[:, line.variant, HASH].take(run_frames - timeline.cursor, mode="clip")
        origin = Origin(timeline.source, timeline.to_timestamp(int(run_frames[0])))
        _, last_address = self._index.spans.add_hashes(match.track_id, int(frames[0]), hashes, origin)
        add_cut(self._index, match.track_id, edge_frame, "seam")
        reference = self._index.spans.read_reference(match.track_id, self._index.spans.get_track_spans(match.track_id))
        if is_before:
            return match._replace(reference=reference, first=0, last=match.last + len(frames), start=start)
        self._sequence.extend_part(end, last_address)
        return match._replace(reference=reference, last=len(reference.frames) - 1, end=end)

    def _report_match(self, match: Match) -> None:
        """Report a play of a known track, after splitting the track if the play's edges call for it."""
        match = self._update_reference(match)
        is_continuation = self._is_continuation(match)
        clear_cuts(self._index, match.track_id, match.reference_start, match.reference_end)
        edges: list[tuple[int, Side]] = []
        if match.start > ONGOING_FRAMES and not is_continuation:
            edges.append((match.reference_start, "start"))
        if match.end < self._timeline.end - ONGOING_FRAMES:
            edges.append((match.reference_end, "end"))
        middle_address = int(match.reference.addresses[(match.first + match.last) // 2])
        for frame, side in edges:
            if track := self._index.get_track(self._get_track_id(middle_address)):
                observe_cut(self._index, track, frame, side)
        track_id = self._get_track_id(middle_address)
        if not is_continuation:
            self._index.count_play(track_id)
        self._add_play(track_id, match.start, match.end, match.reference_start, is_continuation)

    def _update_reference(self, match: Match) -> Match:
        """Return `match` on its track's current timeline, which a merge since the search may have changed."""
        reference = match.reference
        address = int(reference.addresses[match.first])
        span = self._index.spans.find_span(address)
        assert span
        frames = reference.frames + (span.get_frame(address) - match.reference_start)
        return match._replace(reference=reference._replace(track_id=span.track_id, frames=frames))

    def _get_track_id(self, address: int) -> int:
        span = self._index.spans.find_span(address)
        assert span
        return span.track_id

    def _is_continuation(self, match: Match) -> bool:
        if not self._last_play:
            return False
        track_id, end, track_end = self._last_play
        is_restart = match.first < 3 * HASH_RATE and match.reference_start < track_end - ONGOING_FRAMES
        return track_id == match.track_id and match.start - end <= MAX_INTERRUPTION_FRAMES and not is_restart

    def _add_play(self, track_id: int, start: int, end: int, track_frame: int, is_continuation: bool = False) -> None:
        times = self._timeline.to_timestamp(start), self._timeline.to_timestamp(end)
        revision = self._index.get_last_revision()
        self._plays.append(
            Play(track_id, self._timeline.source, *times, track_frame / FRAME_RATE, is_continuation, revision)
        )
        self._last_play = track_id, end, track_frame + end - start
        if end - start > MIN_SONG_FRAMES:
            self._song_end = end

    def _learn_unknown(self, end: int, song: Section | None) -> None:
        """Store the frames from the cursor to `end`: as a new song if they are one, or else as unrecognized audio."""
        timeline = self._timeline
        start = timeline.cursor
        fingerprints = timeline.fingerprints[: end - start]
        is_song = song is not None and end - start > MIN_SONG_FRAMES
        phase = 0 if is_song else -start % STRIDE
        hashes = fingerprints[phase::STRIDE, 0, HASH]
        indexes = np.flatnonzero(hashes)
        if len(indexes) * STRIDE >= MIN_STORED_FRAMES and (not is_song or is_distinctive(fingerprints)):
            hashes = hashes[indexes[0] : indexes[-1] + 1]
            start += phase + STRIDE * int(indexes[0])
            stored_end = min(start + STRIDE * len(hashes), end)
            origin = Origin(timeline.source, timeline.to_timestamp(start))
            track_id, frame = (self._index.insert_track(1), 0) if is_song else (timeline.run_id, start)
            self._sequence.add_part(
                Part(start, stored_end, *self._index.spans.add_hashes(track_id, frame, hashes, origin))
            )
            if is_song:
                self._add_play(track_id, start, stored_end, 0)
        timeline.advance_cursor(end)
