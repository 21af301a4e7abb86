"""Synchronizes the stored excerpts with a directory whose files may have changed since the last run."""

from collections.abc import Callable, Sequence
from pathlib import Path

from streamgenre.annotate.digests import FileDigest, compute_file_digest, locate_excerpts
from streamgenre.annotate.excerpts import Excerpt, select_contrasting_intervals
from streamgenre.annotate.votes import VoteStore
from streamgenre.errors import DataError, StreamgenreError
from streamgenre.labelling import compute_file_moments
from streamgenre.model.model import Model
from streamgenre.sources.location import scan_directory
from streamgenre.text import to_printable

ProgressCallback = Callable[[str, float, float | None], None]
"""Takes an activity, the amount completed and the total."""


class TrackDirectory:
    """The tracks of a listening test. `notify` receives a message for each skipped or renamed file.

    `output_paths` are the files that the test writes, which the scan ignores.
    """

    def __init__(
        self, path: Path, votes: VoteStore, notify: Callable[[str], None], output_paths: Sequence[Path]
    ) -> None:
        self.path = path
        self.digests: dict[str, FileDigest] = {}
        """The digest of each readable track, as of the last scan."""
        self._votes = votes
        self._notify = notify
        self._output_paths = output_paths
        self._skipped_tracks: set[str] = set()
        self._scan_messages: set[str] = set()

    def list_tracks(self) -> list[str]:
        """Return the audio files' relative paths, and report each other entry of the directory once."""
        scan = scan_directory(self.path, keep_duplicates=True, ignored_paths=self._output_paths)
        for message in (*scan.errors, *scan.warnings):
            if message not in self._scan_messages:
                self._scan_messages.add(message)
                self._notify(message)
        return [Path(file).relative_to(self.path).as_posix() for file in scan.audio_paths]

    def scan_excerpts(self, progress: ProgressCallback) -> list[Excerpt]:
        """Return the stored excerpts whose audio is in the directory, and store their current paths and digests."""
        self._update_digests(progress)
        stored_by_id = {excerpt.id: excerpt for excerpt in self._votes.get_excerpts()}
        digest_by_track = {track: digest.content_digest for track, digest in self.digests.items()}
        excerpts = locate_excerpts(stored_by_id.values(), digest_by_track)
        changed = [excerpt for excerpt in excerpts if excerpt != stored_by_id[excerpt.id]]
        for old_track, new_track in sorted({(stored_by_id[excerpt.id].track, excerpt.track) for excerpt in changed}):
            if old_track != new_track:
                self._notify(f"{old_track} has been renamed to {new_track}, and keeps its votes")
        self._warn_if_modified([excerpt for excerpt in changed if not stored_by_id[excerpt.id].content_digest])
        self._votes.update_excerpts(changed)
        return excerpts

    def add_new_tracks(self, model: Model, progress: ProgressCallback) -> None:
        """Select and store excerpts for each track that has none. Skip copies, and silent or unreadable files."""
        excerpts = self.scan_excerpts(progress)
        track_by_digest = {excerpt.content_digest: excerpt.track for excerpt in excerpts}
        known_tracks = {excerpt.track for excerpt in excerpts}
        for index, (track, (_, content_digest)) in enumerate(self.digests.items()):
            progress("Choosing excerpts", index, len(self.digests))
            if content_digest in track_by_digest:
                if track not in known_tracks:
                    self._report_skipped(track, f"it is a copy of {track_by_digest[content_digest]}")
                continue
            try:
                moments = compute_file_moments(self.path / track, model.features, self._notify)
                if not moments.seconds.any():
                    raise DataError("silent")
            except StreamgenreError as error:
                self._report_skipped(track, error)
                continue
            embeddings = moments.mean @ model.segmentation.boundary_model.contrast
            self._votes.add_track(track, content_digest, select_contrasting_intervals(embeddings, moments.seconds))
            track_by_digest[content_digest] = track

    def _update_digests(self, progress: ProgressCallback) -> None:
        cached_digests = self._votes.get_file_digests()
        tracks = self.list_tracks()
        self.digests = {}
        for index, track in enumerate(tracks):
            progress("Reading tracks", index, len(tracks))
            try:
                if to_printable(track) != track:
                    raise DataError("its name has unprintable characters")
                self.digests[track] = compute_file_digest(self.path / track, cached_digests.get(track))
            except (StreamgenreError, OSError) as error:
                self._report_skipped(track, error)
        self._votes.set_file_digests(self.digests)

    def _warn_if_modified(self, excerpts: list[Excerpt]) -> None:
        """Warn of each track modified since its last vote. `excerpts` had no digest, so were matched by path."""
        vote_times = self._votes.get_last_vote_times()
        modified_tracks = {
            excerpt.track
            for excerpt in excerpts
            if excerpt.id in vote_times and (self.path / excerpt.track).stat().st_mtime > vote_times[excerpt.id]
        }
        for track in sorted(modified_tracks):
            self._notify(f"{track} is newer than its votes, which identify it only by path; assuming the same audio")

    def _report_skipped(self, track: str, cause: object) -> None:
        if track not in self._skipped_tracks:
            self._skipped_tracks.add(track)
            self._notify(f"skipped {self.path / track}: {cause}")
