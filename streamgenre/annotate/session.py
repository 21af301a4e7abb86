"""One run of `streamgenre annotate`: prepares the excerpts, serves the listening test and counts the votes."""

import os
import secrets
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from streamgenre.annotate.directory import ProgressCallback, TrackDirectory
from streamgenre.annotate.excerpts import Excerpt
from streamgenre.annotate.results import VoteCounts, find_offered_genre, partition_valid_votes
from streamgenre.annotate.routes import ListeningTest
from streamgenre.annotate.votes import VoteStore
from streamgenre.errors import ConfigError, DataError
from streamgenre.genres import normalize_label
from streamgenre.model.serialization import load_model
from streamgenre.network import is_loopback, split_host_port
from streamgenre.sources.location import AUDIO_SUFFIXES
from streamgenre.web.server import serve_routes

DEFAULT_VOTES_FILE_NAME = "streamgenre-votes.sqlite"


class AnnotationSession:
    """The tracks under `directory` and their votes. `notify` receives each warning.

    `votes_path` defaults to `DEFAULT_VOTES_FILE_NAME` in `directory`, and `dataset_path` to `votes_path` with the
    suffix `.csv`. The paths are validated on construction, so that a bad one fails before anybody votes.
    """

    def __init__(
        self, directory: Path, votes_path: Path | None, dataset_path: Path | None, notify: Callable[[str], None]
    ) -> None:
        votes_path = votes_path or directory / DEFAULT_VOTES_FILE_NAME
        self.dataset_path = dataset_path or votes_path.with_suffix(".csv")
        self._votes = VoteStore(votes_path)
        self._tracks = TrackDirectory(directory, self._votes, notify, [votes_path, self.dataset_path])
        self._notify = notify
        self._reported_reasons: set[str] = set()
        if directory.is_dir():
            _validate_dataset_path(self.dataset_path, votes_path)
        if not directory.is_dir() or not self._tracks.list_tracks():
            raise DataError(f"{directory}: is not a directory with audio files")

    def has_votes(self) -> bool:
        """Return whether any vote is stored, valid or not."""
        return bool(self._votes.count_votes())

    def set_genres(self, genres: Sequence[str]) -> None:
        """Offer `genres`. If it is empty, keep the stored list or default to the bundled model's top-level genres."""
        previous_genres = self._votes.get_genres()
        if genres:
            self._votes.set_genres(list({normalize_label(genre): genre for genre in genres}.values()))
        elif not previous_genres:
            model = load_model()
            self._votes.set_genres([label for label in model.labels if label not in model.taxonomy])
        added_genres = [genre for genre in genres if not find_offered_genre(genre, previous_genres)]
        if previous_genres and added_genres and self.has_votes():
            self._notify(f"the existing votes were cast without {', '.join(added_genres)} among the genres")

    def prepare_excerpts(self, progress: ProgressCallback) -> list[Excerpt]:
        """Select excerpts for the new tracks, and return all playable excerpts. Raise DataError if there are none."""
        self._tracks.add_new_tracks(load_model(), progress)
        excerpts = self._tracks.scan_excerpts(progress)
        self._filter_votes(excerpts)  # Warn of excluded votes before the test starts.
        if not excerpts:
            raise DataError(f"{self._tracks.path}: contains no readable audio file")
        return excerpts

    @contextmanager
    def serve_test(self, excerpts: Sequence[Excerpt], host_port: str, rest_every: int, rest_s: int) -> Iterator[str]:
        """Serve the listening test and yield its URL, which has a random token unless `host_port` is loopback."""
        test = ListeningTest(self._tracks, self._votes, excerpts, self._votes.get_genres(), rest_every, rest_s)
        token = None if is_loopback(split_host_port(host_port)[0]) else secrets.token_urlsafe(16)
        with serve_routes(test.get_routes, host_port, token) as url:
            yield f"{url}?token={token}" if token else url

    def count_valid_votes(self, progress: ProgressCallback) -> VoteCounts:
        """Rescan the directory, and return the votes whose track and genre are still in the test."""
        return self._filter_votes(self._tracks.scan_excerpts(progress))

    def _filter_votes(self, excerpts: Sequence[Excerpt]) -> VoteCounts:
        """Return the valid votes for `excerpts`, and report each reason for excluding a vote once."""
        valid_counts, excluded_counts = partition_valid_votes(
            self._votes.count_votes(), set(excerpts), self._tracks.digests, self._votes.get_genres()
        )
        for reason, count in excluded_counts.items():
            if reason not in self._reported_reasons:
                self._reported_reasons.add(reason)
                self._notify(f"{reason}, so {'1 vote is' if count == 1 else f'{count} votes are'} kept but not counted")
        return valid_counts


def _validate_dataset_path(dataset_path: Path, votes_path: Path) -> None:
    if dataset_path.is_dir():
        raise ConfigError(f"{dataset_path}: is a directory; -o needs a file, such as votes.csv")
    if os.path.realpath(dataset_path) == os.path.realpath(votes_path):
        raise ConfigError(f"{dataset_path}: the data set would overwrite the votes file; give -o another path")
    if dataset_path.suffix.lower() in AUDIO_SUFFIXES:
        raise ConfigError(f"{dataset_path}: has the suffix of an audio file; -o needs a file such as votes.csv")
    if dataset_path.exists() and not dataset_path.is_file():
        raise ConfigError(f"{dataset_path}: is not a regular file")
    try:
        tempfile.TemporaryFile(dir=dataset_path.parent).close()
    except OSError as error:
        raise ConfigError(f"{dataset_path}: cannot be written: {error.strerror}") from None
