"""The audit benchmark with recognized tracks: re-cut segments, pooled genres, tags and propagated answers."""

import shutil
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.audit_stations import Play, write_station
from streamgenre.excerpts.sampling import SEED_FILE_NAME
from streamgenre.history.corrections import correct_segment
from streamgenre.history.import_writer import ImportWriter
from streamgenre.history.library import LibraryTrack, add_library_tracks
from streamgenre.history.query import Query
from streamgenre.history.schema import Span
from streamgenre.history.track_query import query_review_queue
from streamgenre.model.model import Model
from streamgenre.reports.audits import draw_audit, read_audit
from streamgenre.settings.schema import Config, Quota
from streamgenre.tracks import records

MISSED_BOUNDARY_RATE = 0.25
SPLIT_RATE = 0.15
VARIATION_RATE = 0.25
"""The share of plays that get the model's answer for another track with the same true label."""
TAGGED_RATE = 0.3
WRONG_TAG_RATE = 0.2
REVIEWED_TRACK_COUNT = 40


def _simulate_segmenter(plays: Sequence[Play], rng: np.random.Generator) -> list[Play]:
    """Return segments that miss some boundaries between `plays`, add others, and vary in their answers."""
    tracks_by_label = defaultdict(list)
    for play in plays:
        tracks_by_label[play.track.label].append(play.track)
    segments: list[Play] = []
    for track, start_time, end_time in plays:
        if rng.random() < VARIATION_RATE:
            track = tracks_by_label[track.label][rng.integers(len(tracks_by_label[track.label]))]
        if segments and rng.random() < MISSED_BOUNDARY_RATE:
            previous = segments.pop()
            is_longer = end_time - start_time > previous.end_time - previous.start_time
            segments.append(Play(track if is_longer else previous.track, previous.start_time, end_time))
        elif rng.random() < SPLIT_RATE:
            cut_time = round(rng.uniform(start_time, end_time), 3)
            segments += [Play(track, start_time, cut_time), Play(track, cut_time, end_time)]
        else:
            segments.append(Play(track, start_time, end_time))
    return segments


def _store_tracks(state_dir: Path, plays: Sequence[Play], rng: np.random.Generator) -> None:
    """Store the plays of all music, and library tags, not all of them right, for some of its tracks."""
    music = [play for play in plays if play.track.label != "speech"]
    labels = {id(play.track): play.track.label for play in music}
    track_ids = {key: number for number, key in enumerate(labels, 1)}
    library = [
        LibraryTrack(track_ids[key], None, ["pop" if rng.random() < WRONG_TAG_RATE else label], 200)
        for key, label in labels.items()
        if rng.random() < TAGGED_RATE
    ]
    with closing(ImportWriter(state_dir)) as writer:
        writer.add_plays(records.Play(track_ids[id(track)], "fm", start, end, 0) for track, start, end in music)
        with writer.open_transaction() as database:
            add_library_tracks(database, state_dir, library)


def _answer_spans(state_dir: Path, plays: Sequence[Play], spans: Iterable[Span]) -> None:
    for span in spans:
        middle_time = (span.start_time + span.end_time) / 2
        label = plays[bisect_right(plays, middle_time, key=lambda play: play.end_time)].track.label
        labels = {"kind": "speech"} if label == "speech" else {"genres": [label]}
        correct_segment(state_dir, span.id, allow_new=True, **labels)


def _answer_audit(state_dir: Path, plays: Sequence[Play], audit_id: int, item_count: int) -> None:
    items = read_audit(state_dir, audit_id).items[:item_count]
    _answer_spans(state_dir, plays, [item.span for item in items if item.state != "answered"])


def _review_tracks(state_dir: Path, plays: Sequence[Play]) -> None:
    queue = query_review_queue(state_dir, Query(), REVIEWED_TRACK_COUNT)
    _answer_spans(state_dir, plays, [summary.span for summary in queue])


def iter_track_scenarios(
    directory: Path, model: Model, plays: Sequence[Play], quota: Quota, rng: np.random.Generator
) -> Iterator[tuple[str, Path]]:
    """Yield each scenario's description, and a state directory that is valid until the next one."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    early, late = directory / "early", directory / "late"
    config = Config(quotas=(quota,))
    write_station(early, model, _simulate_segmenter(plays, rng))
    (early / SEED_FILE_NAME).write_bytes(rng.bytes(16))
    shutil.copytree(early, late)

    audit_id = draw_audit(early, config, Query(), 200).id
    _store_tracks(early, plays, rng)
    yield "no answers", early
    _answer_audit(early, plays, audit_id, rng.integers(5, 51))
    yield "re-cut after the draw, stops after 5 to 50", early
    _answer_audit(early, plays, audit_id, 100)
    yield "re-cut after the draw, 100 items", early
    _review_tracks(early, plays)
    yield f"the same, then {REVIEWED_TRACK_COUNT} tracks reviewed", early

    _store_tracks(late, plays, rng)
    _review_tracks(late, plays)
    _answer_audit(late, plays, draw_audit(late, config, Query(), 200).id, 100)
    yield f"re-cut and {REVIEWED_TRACK_COUNT} tracks reviewed before the draw, 100 items", late
