"""Simulated stations, whose tracks carry the model's real answers on the corpus's clips."""

import hashlib
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from benchmarks.common import BenchmarkContext
from streamgenre import Segment
from streamgenre.history.schema import connect_history
from streamgenre.history.spans import insert_model, insert_segment, segment_to_span
from streamgenre.model.model import Model
from streamgenre.settings.schema import Quota

ROOT = Path(__file__).parents[1]
START_TIME = 1_767_571_200  # A Monday, at midnight UTC.
MEAN_SONG_S = 210
MEAN_SPEECH_S = 120
ZIPF_EXPONENT = 0.7
LIBRARY_FRACTION = 0.7
"""The share of a genre's clips that one station has in its rotation."""


class Track(NamedTuple):
    """A clip's true label, a genre or "speech", and its longest segment."""

    label: str
    collection: str
    segment: Segment


class Play(NamedTuple):
    """One airing of a track."""

    track: Track
    start_time: float
    end_time: float


class StationFormat(NamedTuple):
    """The expected share of each label, and the fields of the quota to audit."""

    shares: Mapping[str, float]
    quota_fields: Mapping[str, object]


def _create_format(shares: str, **quota_fields: object) -> StationFormat:
    pairs = (item.split() for item in shares.split(", "))
    return StationFormat({label: int(percent) / 100 for label, percent in pairs}, quota_fields)


FORMATS = {
    "jazz": _create_format("jazz 40, blues 10, soul 15, classical 10, speech 25", genre="jazz"),
    "roots": _create_format("blues 45, rock 20, country 10, jazz 10, speech 15", genre="blues"),
    "late night": _create_format("jazz 25, blues 15, soul 20, folk 10, ambient 10, speech 20", genre=("jazz", "blues")),
    "rock": _create_format("rock 50, pop 15, blues 5, electronic 10, speech 20", genre="rock"),
    "country": _create_format("country 35, folk 15, rock 20, pop 5, speech 25", genre="country", of="music"),
    "classical": _create_format("classical 45, jazz 10, ambient 10, folk 10, speech 25", genre="classical"),
    "urban": _create_format("hip-hop 35, soul 20, reggae 10, electronic 15, speech 20", genre="hip-hop"),
    "dance": _create_format("electronic 45, pop 15, hip-hop 15, ambient 10, speech 15", genre="electronic"),
    "hits": _create_format("pop 30, rock 20, electronic 15, hip-hop 15, speech 20", genre="pop"),
    "talk": _create_format("speech 55, rock 15, pop 10, folk 10, soul 10", kind="speech"),
}


def load_tracks(context: BenchmarkContext, model: Model) -> list[Track]:
    """Return the test split's speech and single-genre music. The model's answers are cached in the work directory."""
    sys.path.append(str(ROOT / "models"))
    from recipe.error_rates import label_clips, select_clips

    digest = hashlib.sha256((ROOT / "streamgenre/bundled.sgm").read_bytes()).hexdigest()[:12]
    cache_path = context.work_directory / f"audit-tracks-{digest}.json"
    if not cache_path.exists():
        clips = [clip for clip in select_clips(context.corpus_directory, "test") if clip.kind != "noise"]
        tracks = [
            Track(
                clip.single_genre or clip.kind, clip.collection, max(segments, key=lambda item: item.end - item.start)
            )
            for clip, segments in zip(clips, label_clips(model, clips), strict=True)
            if segments
        ]
        cache_path.write_bytes(msgspec.json.encode(tracks))
    return msgspec.json.decode(cache_path.read_bytes(), type=list[Track])


def schedule_plays(
    tracks: Sequence[Track], shares: Mapping[str, float], duration_s: float, rng: np.random.Generator
) -> list[Play]:
    """Fill `duration_s` from a random library. Within a genre, the tracks are played in a Zipf rotation."""
    library, weights, lengths_s = [], [], []
    for label, share in shares.items():
        candidates = [track for track in tracks if track.label == label]
        indexes = rng.permutation(len(candidates))[: max(1, round(LIBRARY_FRACTION * len(candidates)))]
        popularity = np.arange(1, len(indexes) + 1) ** -ZIPF_EXPONENT
        mean_s = MEAN_SPEECH_S if label == "speech" else MEAN_SONG_S
        library += [candidates[index] for index in indexes]
        weights += list(share / mean_s * popularity / popularity.sum())
        lengths_s += list((mean_s * rng.uniform(0.6, 1.4, len(indexes))).round())
    plays, start_time, end_time = [], START_TIME, START_TIME + duration_s
    for index in rng.choice(len(library), int(duration_s / MEAN_SPEECH_S * 2), p=np.divide(weights, sum(weights))):
        if start_time < end_time:
            plays.append(Play(library[index], start_time, min(start_time + float(lengths_s[index]), end_time)))
            start_time = plays[-1].end_time
    return plays


def is_match(label: str, quota: Quota) -> bool:
    return label in quota.genres or label == quota.kind


def compute_true_share(plays: Sequence[Play], quota: Quota) -> float:
    counted = [play for play in plays if quota.of == "airtime" or play.track.label != "speech"]
    match_s = sum(play.end_time - play.start_time for play in counted if is_match(play.track.label, quota))
    return match_s / sum(play.end_time - play.start_time for play in counted)


def write_station(state_dir: Path, model: Model, plays: Sequence[Play]) -> None:
    state_dir.mkdir()
    with closing(connect_history(state_dir, write=True)) as database, database:
        insert_model(database, model)
        for track, start_time, end_time in plays:
            segment = msgspec.structs.replace(track.segment, source="fm", start_time=start_time, end_time=end_time)
            insert_segment(database, segment_to_span(segment)._replace(seq=None))
