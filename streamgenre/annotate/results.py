"""Aggregates votes as in section 3.2 of the thesis, and writes the resulting data set."""

import io
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from streamgenre.annotate.excerpts import Excerpt
from streamgenre.files import write_atomically
from streamgenre.genres import normalize_label
from streamgenre.output.tables import TextTable, write_csv
from streamgenre.sources.file_tags import read_file_tags
from streamgenre.text import format_duration

VoteCounts = Mapping[Excerpt, Counter[str]]


def find_offered_genre(genre: str, offered: Sequence[str]) -> str | None:
    """Return the item of `offered` that equals `genre` after normalization, or None."""
    if genre in offered:
        return genre
    return next((candidate for candidate in offered if normalize_label(candidate) == normalize_label(genre)), None)


def partition_valid_votes(
    counts: VoteCounts, excerpts: Collection[Excerpt], tracks: Collection[str], offered: Sequence[str]
) -> tuple[VoteCounts, Counter[str]]:
    """Return the valid votes, and the number of excluded votes for each reason.

    `excerpts` are those still in the test, `tracks` the directory's readable files, and `offered` the current genres.
    """
    valid_counts: dict[Excerpt, Counter[str]] = defaultdict(Counter)
    excluded_counts: Counter[str] = Counter()
    for excerpt, votes in counts.items():
        if excerpt not in excerpts:
            reason = "has been replaced by other audio" if excerpt.track in tracks else "is missing or cannot be read"
            excluded_counts[f"{excerpt.track} {reason}"] += votes.total()
            continue
        for genre, count in votes.items():
            if offered_genre := find_offered_genre(genre, offered):
                valid_counts[excerpt][offered_genre] += count
            else:
                excluded_counts[f"{genre!r} is no longer among the genres"] += count
    return dict(valid_counts), excluded_counts


def select_winning_genres(votes: Counter[str]) -> list[str]:
    """Return the genre with the most votes, or all that tie for it."""
    return [genre for genre, count in votes.items() if count == max(votes.values())]


@dataclass(frozen=True)
class TrackResult:
    """The aggregated votes for one track."""

    votes: Counter[str]
    """Summed over the track's excerpts."""
    genres: list[str]
    """The union of its excerpts' winning genres."""

    @property
    def unanimity(self) -> float:
        """The share of the track's votes that went to its top genre."""
        return max(self.votes.values()) / self.votes.total()


def compute_track_results(counts: VoteCounts) -> dict[str, TrackResult]:
    votes_by_track = defaultdict(list)
    for excerpt, votes in counts.items():
        votes_by_track[excerpt.track].append(votes)
    return {
        track: TrackResult(
            sum(track_votes, Counter()),
            list(dict.fromkeys(genre for votes in track_votes for genre in select_winning_genres(votes))),
        )
        for track, track_votes in votes_by_track.items()
    }


def build_result_tables(counts: VoteCounts) -> list[TextTable]:
    def format_distribution(votes: Counter[str]) -> str:
        return ", ".join(f"{genre} {count / votes.total():.0%}" for genre, count in votes.most_common())

    excerpt_rows = [
        [excerpt.track, format_duration(excerpt.start), votes.total(), format_distribution(votes)]
        for excerpt, votes in counts.items()
    ]
    track_rows = [
        [track, result.votes.total(), f"{result.unanimity:.0%}", ", ".join(result.genres)]
        for track, result in compute_track_results(counts).items()
    ]
    return [
        TextTable("Spread of votes", ["track", "from", "votes", "spread"], excerpt_rows),
        TextTable("Tracks", ["track", "votes", "unanimity", "elected genres"], track_rows),
    ]


def write_dataset(counts: VoteCounts, directory: Path, dataset_path: Path) -> None:
    """Write a CSV file that `train` reads: one row per excerpt, with its winning genres."""
    rows: list[list[object]] = [["path", "start", "end", "genres", "artist", "album", "votes"]]
    for excerpt, votes in counts.items():
        track_path = directory / excerpt.track
        tags = read_file_tags(track_path)
        # The "./" prefix prevents a spreadsheet from evaluating the path as a formula.
        relative_path = os.path.join(".", os.path.relpath(track_path.resolve(), dataset_path.resolve().parent))
        artist, album = [" ".join(tags[name]) for name in ("artist", "album")]
        genres = "|".join(select_winning_genres(votes))
        rows.append([relative_path, excerpt.start, excerpt.end, genres, artist, album, votes.total()])
    text = io.StringIO()
    write_csv(rows, text)
    with write_atomically(dataset_path) as output:
        output.write(text.getvalue().encode())
