"""Measures the coverage and the width of quota intervals on simulated stations, with and without an audit."""

import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from benchmarks.audit_stations import (
    FORMATS,
    START_TIME,
    Play,
    Track,
    compute_true_share,
    is_match,
    load_tracks,
    schedule_plays,
    write_station,
)
from benchmarks.audit_tracks import iter_track_scenarios
from benchmarks.common import BenchmarkContext, print_result
from streamgenre import load_model
from streamgenre.excerpts.sampling import SEED_FILE_NAME
from streamgenre.history.query import Query
from streamgenre.history.schema import open_transaction
from streamgenre.model.model import Model
from streamgenre.periods import DAY_S, HOUR_S
from streamgenre.reports.audits import draw_audit
from streamgenre.reports.quotas import evaluate_quotas
from streamgenre.settings.schema import Config, Quota

AUDITED_STATION_COUNT = 15
UNAUDITED_STATION_COUNT = 4
RECOGNIZED_STATION_COUNT = 5
"""All are for each format."""
LIMIT_DISTANCE = 0.4
GENRES = sorted({label for station_format in FORMATS.values() for label in station_format.shares} - {"speech"})


class Trial(NamedTuple):
    """One interval, and the true share."""

    true_share: float
    lower_bound: float
    upper_bound: float

    @property
    def is_covered(self) -> bool:
        return self.lower_bound - 1e-9 <= self.true_share <= self.upper_bound + 1e-9

    @property
    def half_width(self) -> float:
        return (self.upper_bound - self.lower_bound) / 2

    @property
    def decisions(self) -> list[bool]:
        """Whether the interval excludes each limit that is LIMIT_DISTANCE from the truth, and within 0 to 1."""
        limits = (self.true_share - LIMIT_DISTANCE, self.true_share + LIMIT_DISTANCE)
        return [not self.lower_bound <= limit <= self.upper_bound for limit in limits if 0 < limit < 1]


def _create_quota(fields: Mapping[str, object]) -> Quota:
    return Quota(name="quota", at_least=0.3, tz="UTC", **fields)


def _evaluate_station(state_dir: Path, plays: Sequence[Play], quota: Quota) -> Trial:
    (result,) = evaluate_quotas(state_dir, [quota], Query(since=START_TIME, until=plays[-1].end_time))
    return Trial(compute_true_share(plays, quota), *result.bounds)


def _replace_answers(state_dir: Path, plays: Iterable[Play]) -> None:
    """Make the true labels of `plays` the only corrections, in one transaction."""
    labels = (
        (*(("speech", "[]") if track.label == "speech" else ("music", json.dumps([track.label]))), end_time)
        for track, _, end_time in plays
    )
    with open_transaction(state_dir, write=True) as database:
        database.execute(
            "UPDATE spans SET corrected_kind = NULL, corrected_genres = NULL WHERE corrected_kind NOT NULL"
        )
        database.executemany("UPDATE spans SET corrected_kind = ?, corrected_genres = ? WHERE end_time = ?", labels)


def _select_answers(
    drawn: Sequence[Play], plays: Sequence[Play], quota: Quota, rng: np.random.Generator
) -> dict[str, Sequence[Play]]:
    """Return the plays that each kind of user answers."""
    first = drawn[:100]
    matches = [play for play in plays if is_match(play.track.label, quota)]
    return {
        "100 answers": first,
        "200 answers": drawn,
        "stops after 5 to 50": drawn[: rng.integers(5, 51)],
        "100, skips 10% at random": [play for play in first if rng.random() > 0.1],
        "100, skips half of the unfavourable": [
            play for play in first if is_match(play.track.label, quota) or rng.random() > 0.5
        ],
        "100, and corrects 300 favourable segments": [*first, *matches[:300]],
        "100, one day of 7 has no audio": [play for play in first if play.start_time >= START_TIME + DAY_S],
    }


def _run_audits(state_dir: Path, plays: Sequence[Play], quota: Quota, rng: np.random.Generator) -> dict[str, Trial]:
    (state_dir / SEED_FILE_NAME).write_bytes(rng.bytes(16))
    plays_by_start = {play.start_time: play for play in plays}
    audit = draw_audit(state_dir, Config(quotas=(quota,)), Query(), 200)
    drawn = [plays_by_start[item.span.start_time] for item in audit.items]
    trials = {}
    for scenario, answers in _select_answers(drawn, plays, quota, rng).items():
        _replace_answers(state_dir, answers)
        trials[scenario] = _evaluate_station(state_dir, plays, quota)
    return trials


def _iter_unaudited_cases(
    tracks: Sequence[Track], rng: np.random.Generator
) -> Iterator[tuple[list[Play], dict[str, list[Mapping[str, object]]]]]:
    """Yield each station's plays, and the quotas to evaluate on it under each heading."""
    every_genre = [{"genre": genre} for genre in GENRES]
    for shares, fields in [*FORMATS.values()] * UNAUDITED_STATION_COUNT:
        yield (
            schedule_plays(tracks, shares, DAY_S, rng),
            {"a day, its own quota": [fields], "a day, every genre": every_genre},
        )
        yield schedule_plays(tracks, shares, HOUR_S, rng), {"an hour, its own quota": [fields]}
    for genre in GENRES:
        yield schedule_plays(tracks, {genre: 1}, DAY_S, rng), {"a day of one genre, every genre": every_genre}


def _print_trials(description: str, trials: Sequence[Trial], *extra_figures: str) -> None:
    figures = (
        f"{len(trials)} intervals, {fmean(trial.is_covered for trial in trials):.1%} hold the truth",
        f"half-width {fmean(trial.half_width for trial in trials):.3f}",
        *extra_figures,
    )
    print_result(description, ", ".join(figures))


def _format_relative_cost(trials: Sequence[Trial], answer_count: int) -> str:
    """Compare `answer_count` with the size at which a plain random sample's normal interval is as narrow."""
    variance = fmean(trial.true_share * (1 - trial.true_share) for trial in trials)
    plain_count = 1.96**2 * variance / fmean(trial.half_width**2 for trial in trials)
    return f"{answer_count / plain_count:.2f} of a plain sample's answers"


def _measure_unaudited(tracks: Sequence[Track], create_station: Callable[[Sequence[Play]], Path]) -> None:
    trials = defaultdict(list)
    for plays, quotas in _iter_unaudited_cases(tracks, np.random.default_rng(0)):
        state_dir = create_station(plays)
        for heading, quota_fields in quotas.items():
            trials[heading] += [_evaluate_station(state_dir, plays, _create_quota(fields)) for fields in quota_fields]
    for heading, heading_trials in trials.items():
        decided_share = fmean(is_decided for trial in heading_trials for is_decided in trial.decisions)
        _print_trials(
            f"no audit: {heading}", heading_trials, f"{decided_share:.0%} of limits {LIMIT_DISTANCE} away decided"
        )


def _measure_audited(tracks: Sequence[Track], create_station: Callable[[Sequence[Play]], Path]) -> None:
    rng = np.random.default_rng(1)
    trials = defaultdict(list)
    for name, (shares, fields) in FORMATS.items():
        for _ in range(AUDITED_STATION_COUNT):
            plays = schedule_plays(tracks, shares, 7 * DAY_S, rng)
            for scenario, trial in _run_audits(create_station(plays), plays, _create_quota(fields), rng).items():
                trials[scenario].append(trial)
        widths = (
            fmean(trial.half_width for trial in trials[f"{count} answers"][-AUDITED_STATION_COUNT:])
            for count in (100, 200)
        )
        print_result(f"audit: {name}, half-width at 100; 200 answers", "; ".join(f"{width:.3f}" for width in widths))
    for scenario, scenario_trials in trials.items():
        costs = [_format_relative_cost(scenario_trials, int(scenario[:3]))] if scenario.endswith("answers") else []
        _print_trials(f"audit: {scenario}", scenario_trials, *costs)


def _measure_recognized(tracks: Sequence[Track], model: Model, directory: Path) -> None:
    rng = np.random.default_rng(2)
    trials = defaultdict(list)
    for shares, fields in [*FORMATS.values()] * RECOGNIZED_STATION_COUNT:
        plays, quota = schedule_plays(tracks, shares, 7 * DAY_S, rng), _create_quota(fields)
        for scenario, state_dir in iter_track_scenarios(directory, model, plays, quota, rng):
            trials[scenario].append(_evaluate_station(state_dir, plays, quota))
    for scenario, scenario_trials in trials.items():
        _print_trials(f"tracks: {scenario}", scenario_trials)


def main(context: BenchmarkContext) -> None:
    model = load_model()
    tracks = load_tracks(context, model)

    def create_station(plays: Sequence[Play]) -> Path:
        state_dir = context.scratch_directory / "station"
        shutil.rmtree(state_dir, ignore_errors=True)
        write_station(state_dir, model, plays)
        return state_dir

    _measure_unaudited(tracks, create_station)
    _measure_audited(tracks, create_station)
    _measure_recognized(tracks, model, context.scratch_directory / "tracks")
