"""The results of recognition. A track's offsets are on its own timeline, which may start below 0 after it has grown."""

from itertools import pairwise

from msgspec import Struct
from msgspec.structs import replace

MAX_SHORT_S = 62.0
"""A track up to this long is a short item, such as an advert or a jingle."""
_MIN_FRAGMENT_S = 3.0


class Track(Struct, frozen=True):
    """A track's extent on its timeline. `play_count` counts the plays that the index has matched or learned."""

    track_id: int
    start_s: float
    end_s: float
    is_library: bool
    play_count: int

    @property
    def duration_s(self) -> float:
        return self.end_s - self.start_s

    @property
    def is_short(self) -> bool:
        return self.duration_s <= MAX_SHORT_S


class LiveMatch(Struct, frozen=True):
    """A provisional match: from the stream position `start`, the audio is `offset_s` after the track's start."""

    track_id: int
    start: float
    offset_s: float


class Play(Struct, frozen=True):
    """One airing of a track, between two Unix times. It begins at `offset_s` on the track's timeline.

    Attributes:
        is_continuation: Whether it resumes the source's previous play after an interruption or an edit.
        revision: The last revision of the index that `track_id` and `offset_s` reflect.
    """

    track_id: int
    source: str
    start_time: float
    end_time: float
    offset_s: float
    is_continuation: bool = False
    revision: int = 0


class Discovery(Struct, frozen=True, tag=True):
    """Stored audio has repeated and become a track. `play` is its first airing, which had no track until then."""

    play: Play


class Reassignment(Struct, frozen=True, tag=True):
    """The offsets from `start_s` to `end_s` of one track belong to another, where they are greater by `shift_s`.

    With `is_merge` the old track no longer exists. Otherwise it was split, and the new track is new.
    """

    old_track_id: int
    new_track_id: int
    start_s: float
    end_s: float
    shift_s: float
    is_merge: bool

    def reassign_play(self, play: Play) -> list[Play]:
        """Return `play` after this change: one play, or two if it spans a split."""
        if play.track_id != self.old_track_id:
            return [play]
        cuts = [play.start_time + offset_s - play.offset_s for offset_s in (self.start_s, self.end_s)]
        inner_cuts = [cut for cut in cuts if play.start_time + _MIN_FRAGMENT_S < cut < play.end_time - _MIN_FRAGMENT_S]
        times = [play.start_time, *([] if self.is_merge else inner_cuts), play.end_time]
        plays = []
        for start_time, end_time in pairwise(times):
            offset_s = play.offset_s + start_time - play.start_time
            part = replace(play, start_time=start_time, end_time=end_time, offset_s=offset_s)
            if self.is_merge or cuts[0] <= (start_time + end_time) / 2 < cuts[1]:
                part = replace(part, track_id=self.new_track_id, offset_s=offset_s + self.shift_s)
            plays.append(part)
        return plays


Revision = Discovery | Reassignment
"""A change to the index that affects plays which were reported earlier."""
