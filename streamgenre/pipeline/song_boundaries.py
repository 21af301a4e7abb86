"""Detects and reviews track boundaries with a SongBoundaryModel."""

import numpy as np

from streamgenre.arrays import Floats
from streamgenre.model.segmentation import SongBoundaryModel
from streamgenre.pipeline.boundaries import (
    MAX_REVIEW_S,
    STEP_S,
    TITLE_BONUS_LOG_ODDS,
    BoundaryCandidate,
    BoundaryContext,
    BoundaryDetector,
    StepPeakFinder,
    is_near_title_change,
)
from streamgenre.pipeline.segment_buffer import SecondFeatures
from streamgenre.pipeline.song_features import SongHistory

SCORING_AGES_S = (3, 4, 6, 10, 16, 28)
"""The ages at which a candidate is scored."""
MIN_NEAREST_DISTANCE_RATIO = 0.7
"""A candidate nearer to earlier material than this fraction of `min_step_distance` is not scored, to save time."""
MIN_LOG_ODDS = -5.0
"""A candidate below this is not scored again, and no title change is moved to it."""
MAX_MOVE_S = 10
"""A boundary can move this far forward, as from a song's last chord to the start of the next song."""
TITLE_OFFSET_PENALTY = 0.1
"""The log-odds by which a candidate is less probable for each second between it and a title change."""

MIN_SILENCE_S = 5
MIN_SILENCE_AFTER_FADE_S = 9
"""A shorter silence belongs to the track before it."""
FADE_DB = 20
"""A track has faded out if the second before its last audible one is this much below its loudest recent second."""
LEVEL_WINDOW_S = 20
MIN_TALK_FRACTION = 0.75
"""Speech is talk, and not part of a song, if this fraction of it is certain and the music has stopped or is ducked."""
DUCKING_DB = 6
MIN_NOISE_FRACTION = 0.4
"""Noise is not part of the adjacent track if this fraction of it is certain, unless it is QUIET_NOISE_DB quieter."""
QUIET_NOISE_DB = 12


class SongBoundaryDetector(BoundaryDetector):
    """Makes each peak of the step distance a candidate, and scores it at SCORING_AGES_S."""

    reviews_sequences = True

    def __init__(self, model: SongBoundaryModel) -> None:
        self.history = SongHistory(model.contrast.shape[1])
        super().__init__(self.history.embeddings)
        self._model = model
        self._peak_finder = StepPeakFinder(self.embeddings, model.min_step_distance, SCORING_AGES_S)
        self._log_odds: dict[int, float] = {}
        """The latest score of each candidate of the last MAX_REVIEW_S, by position."""
        self._accepted_log_odds = 0.0
        """The score of the last candidate that was returned."""
        self._last_audible_s = 0

    def push(self, second: SecondFeatures, embedding: Floats) -> None:
        self.history.push(embedding, second.audible, second.evidence)
        if second.audible:
            self._last_audible_s = self.embeddings.end

    def get_min_silence_s(self) -> int:
        if not 0 < self.embeddings.end - self._last_audible_s <= MIN_SILENCE_AFTER_FADE_S:
            return MIN_SILENCE_S
        levels_db = self.history.get_levels(self._last_audible_s - LEVEL_WINDOW_S, self._last_audible_s - 1)
        levels_db = levels_db[-max(self._last_audible_s - 1, 1) :].mean(axis=1)
        return MIN_SILENCE_AFTER_FADE_S if levels_db.max() - levels_db[-1] > FADE_DB else MIN_SILENCE_S

    def is_possible_passage(self, start_s: int, end_s: int) -> bool:
        if self.history.compute_certain_fraction(start_s, end_s) < MIN_TALK_FRACTION:
            return True
        music_db = self.history.get_levels(max(start_s - LEVEL_WINDOW_S, 0), start_s)
        speech_db = self.history.get_levels(start_s, end_s)
        return bool(np.median(music_db.min(axis=1)) - np.median(speech_db.min(axis=1)) < DUCKING_DB)

    def is_possible_fade(self, noise_s: range, music_s: range) -> bool:
        if self.history.compute_certain_fraction(noise_s.start, noise_s.stop) < MIN_NOISE_FRACTION:
            return True
        music_s = music_s[-LEVEL_WINDOW_S:] if music_s.start < noise_s.start else music_s[:LEVEL_WINDOW_S]
        music_db, noise_db = (
            np.quantile(self.history.get_levels(seconds.start, seconds.stop), 0.75) for seconds in (music_s, noise_s)
        )
        return bool(music_db - noise_db > QUIET_NOISE_DB)

    def _compute_log_odds(self, context: BoundaryContext) -> float:
        return float(self._model.compute_log_odds(self.history.extract_features(context)))

    def _score_candidate(self, track_start_s: int, position_s: int) -> float:
        if position_s not in self._log_odds:
            self._log_odds = {key: value for key, value in self._log_odds.items() if key > position_s - MAX_REVIEW_S}
            distance = self.history.compute_nearest_distance(track_start_s, position_s)
            is_new_material = distance >= MIN_NEAREST_DISTANCE_RATIO * self._model.min_step_distance
            self._log_odds[position_s] = 0.0 if is_new_material else -np.inf
        if self._log_odds[position_s] > MIN_LOG_ODDS:
            context = BoundaryContext(track_start_s, position_s, position_s, self.embeddings.end)
            self._log_odds[position_s] = self._compute_log_odds(context)
        return self._log_odds[position_s]

    def find_candidate(
        self, track_start_s: int, confirmed_start_s: int, title_change_s: int | None
    ) -> BoundaryCandidate | None:
        scored_candidates = [
            self._evaluate_position(position_s, track_start_s, confirmed_start_s, title_change_s)
            for position_s in self._peak_finder.update(track_start_s + STEP_S)
        ]
        if not any(scored_candidates):
            return None
        self._accepted_log_odds, candidate = max(filter(None, scored_candidates))
        return candidate

    def _evaluate_position(
        self, position_s: int, track_start_s: int, confirmed_start_s: int, title_change_s: int | None
    ) -> tuple[float, BoundaryCandidate] | None:
        """Return the score and the candidate if `position_s` is a boundary, or better than the pending one."""
        candidate = BoundaryCandidate(position_s, is_near_title_change(position_s, title_change_s))
        threshold = self._model.change_log_odds - candidate.has_title_change * TITLE_BONUS_LOG_ODDS
        log_odds = self._score_candidate(track_start_s, position_s)
        has_pending = confirmed_start_s < track_start_s
        context = BoundaryContext(confirmed_start_s, position_s, position_s, self.embeddings.end)
        if log_odds > threshold:
            is_return = has_pending and not candidate.has_title_change and self.is_same_track(context, is_final=False)
            return None if is_return else (log_odds, candidate)
        if has_pending and position_s - track_start_s <= MAX_MOVE_S and context.tail_end_s - position_s <= STEP_S + 1:
            log_odds = self._compute_log_odds(context)
            if log_odds > max(threshold, self._accepted_log_odds):
                return log_odds, candidate._replace(replaces_pending=True)
        return None

    def locate_title_change(self, position_s: int, positions_s: range) -> int:
        scores = {position_s: MIN_LOG_ODDS} | {
            candidate_s: log_odds - TITLE_OFFSET_PENALTY * abs(candidate_s - position_s)
            for candidate_s, log_odds in self._log_odds.items()
            if candidate_s in positions_s and log_odds > MIN_LOG_ODDS
        }
        return max(scores, key=scores.__getitem__)

    def is_same_track(self, context: BoundaryContext, is_final: bool) -> bool:
        threshold = self._model.final_log_odds if is_final else self._model.withdrawal_log_odds
        return self._compute_log_odds(context) < threshold
