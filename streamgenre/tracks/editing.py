"""Splits and merges tracks as their plays reveal their true extents. Every function needs an open transaction.

A cut is a frame inside a track at which a play has started or ended, or a seam at which two parts were joined. One play
that starts late or ends early proves nothing, so a track is split only where two cuts agree.
"""

from typing import Literal

from streamgenre.dsp.fingerprint import FRAME_RATE
from streamgenre.tracks.index import TrackIndex
from streamgenre.tracks.records import MAX_SHORT_S, Reassignment, Track
from streamgenre.tracks.schema import HASH_RATE
from streamgenre.tracks.spans import MAX_FRAME

Side = Literal["start", "end", "seam"]
MIN_PART_S = 4.0
CUT_TOLERANCE_S = 2.5
SONG_CUT_TOLERANCE_S = 6.0
"""Two songs are separated by a fade or a gap, so the end of one is further from the start of the other."""
MAX_ADDRESS_DISTANCE = 3 * HASH_RATE
SIMULTANEOUS_S = 45.0
"""Airings that start within this time of each other on two sources are one simulcast, and not a repetition."""


def add_cut(index: TrackIndex, track_id: int, frame: int, side: Side) -> None:
    index.database.execute("INSERT OR IGNORE INTO cuts VALUES (?, ?, ?)", (track_id, frame, side))


def clear_cuts(index: TrackIndex, track_id: int, start_frame: int, end_frame: int) -> None:
    """Delete the cuts, but not the seams, that a play from `start_frame` to `end_frame` has passed through."""
    margin = SONG_CUT_TOLERANCE_S * FRAME_RATE
    index.database.execute(
        "DELETE FROM cuts WHERE track_id = ? AND frame > ? AND frame < ? AND side != 'seam'",
        (track_id, start_frame + margin, end_frame - margin),
    )


def observe_cut(index: TrackIndex, track: Track, frame: int, side: Side) -> None:
    """Record that a play starts or ends at `frame`, and split `track` there if an earlier cut agrees."""
    if track.is_library or not track.start_s + MIN_PART_S <= frame / FRAME_RATE <= track.end_s - MIN_PART_S:
        return
    tolerance = (CUT_TOLERANCE_S if track.is_short else SONG_CUT_TOLERANCE_S) * FRAME_RATE
    nearby = "FROM cuts WHERE track_id = ? AND frame BETWEEN ? AND ?"
    parameters = (track.track_id, frame - tolerance, frame + tolerance)
    cuts = index.database.execute(f"SELECT frame, side {nearby}", parameters).fetchall()
    agreeing_frames = [other_frame for other_frame, other_side in cuts if other_side != side or track.is_short]
    if not agreeing_frames:
        add_cut(index, track.track_id, frame, side)
        return
    index.database.execute(f"DELETE {nearby}", parameters)
    _split_track(index, track, (frame + min(agreeing_frames, key=lambda other: abs(other - frame))) // 2)


def _split_track(index: TrackIndex, track: Track, frame: int) -> None:
    """Move one side of `frame` to a new track. The ID stays with a song, or else with the part that was first."""
    cut_s = frame / FRAME_RATE
    is_left_song, is_right_song = cut_s - track.start_s > MAX_SHORT_S, track.end_s - cut_s > MAX_SHORT_S
    retains_left = is_left_song if is_left_song != is_right_song else cut_s > MIN_PART_S
    start, end = (frame, MAX_FRAME) if retains_left else (-MAX_FRAME, frame)
    new_id = index.insert_track(track.play_count)
    _move_frames(index, track.track_id, start, end, new_id, 0)
    index.log_revision(Reassignment(track.track_id, new_id, start / FRAME_RATE, end / FRAME_RATE, 0.0, is_merge=False))


def _move_frames(index: TrackIndex, old_id: int, start: int, end: int, new_id: int, shift: int) -> None:
    index.spans.move_frames(old_id, start, end, new_id, shift)
    index.database.execute(
        "UPDATE OR REPLACE cuts SET track_id = ?, frame = frame + ? WHERE track_id = ? AND frame BETWEEN ? AND ?",
        (new_id, shift, old_id, start, end),
    )
    index.database.execute(
        "UPDATE tracks SET is_pinned = 1 WHERE id = ? AND (SELECT is_pinned FROM tracks WHERE id = ?)", (new_id, old_id)
    )


def replace_track(index: TrackIndex, old_id: int, new_id: int, shift: int) -> None:
    """Remove the track `old_id`, and log that its frame f is the frame `f + shift` of `new_id`."""
    index.remove_track(old_id)
    limit_s = MAX_FRAME / FRAME_RATE
    index.log_revision(Reassignment(old_id, new_id, -limit_s, limit_s, shift / FRAME_RATE, is_merge=True))


def merge_tracks(index: TrackIndex, left_id: int, right_id: int, seam_frame: int, shift: int) -> None:
    """Join two tracks under the lower ID. `seam_frame` is on the left one's timeline, as is a right frame + `shift`."""
    add_cut(index, left_id, seam_frame, "seam")
    old_id, new_id, shift = (right_id, left_id, shift) if left_id < right_id else (left_id, right_id, -shift)
    _move_frames(index, old_id, -MAX_FRAME, MAX_FRAME, new_id, shift)
    replace_track(index, old_id, new_id, shift)


def count_transition(index: TrackIndex, from_address: int, to_address: int, timestamp: float) -> int:
    """Record that the audio at `to_address` followed that at `from_address`. Return how often in a row it has."""
    nearby = "FROM transitions WHERE from_address BETWEEN ? AND ?"
    bounds = (from_address - MAX_ADDRESS_DISTANCE, from_address + MAX_ADDRESS_DISTANCE)
    rows = index.database.execute(f"SELECT to_address, count, last_time {nearby}", bounds).fetchall()
    count = max(
        (
            old_count + (abs(timestamp - last_time) > SIMULTANEOUS_S)
            for address, old_count, last_time in rows
            if abs(address - to_address) <= MAX_ADDRESS_DISTANCE
        ),
        default=1,
    )
    index.database.execute(f"DELETE {nearby}", bounds)
    index.database.execute("INSERT INTO transitions VALUES (?, ?, ?, ?)", (from_address, to_address, count, timestamp))
    return int(count)
