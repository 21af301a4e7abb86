"""Builds a day of a station whose true genres are known, and a model whose error rates describe it."""

from contextlib import closing

import numpy as np

from streamgenre.history.query import Query
from streamgenre.history.schema import connect_history
from streamgenre.history.spans import insert_model, insert_segment, segment_to_span
from streamgenre.model.error_rates import ErrorRates
from streamgenre.reports.quotas import evaluate_quotas
from streamgenre.settings.schema import Quota
from tests.support.history import HOUR_S, NOON, make_model, make_segment

DAY_START_S = 20 * HOUR_S
"""08:00 in Paris on the Monday after NOON."""
DAY_S = 10 * HOUR_S
CONFUSIONS = {
    "jazz": {"jazz": 40, "blues": 8, "rock": 2},
    "blues": {"blues": 38, "jazz": 6, "rock": 6},
    "rock": {"rock": 45, "blues": 4, "jazz": 1},
}
ERROR_RATES = ErrorRates(
    kinds={name: {kind: {kind: 200} for kind in ("music", "speech", "noise")} for name in "abc"},
    genres=dict.fromkeys("abc", CONFUSIONS),
)


def make_quota(**fields):
    defaults = {"name": "q", "genre": "Jazz", "hours": "08:00-18:00", "per": "day", "tz": "Europe/Paris"}
    return Quota(**defaults | ({} if "at_most" in fields else {"at_least": 0.3}) | fields)


def evaluate_quota(state_dir, query=None, **fields):
    (result,) = evaluate_quotas(state_dir, [make_quota(**fields)], query or Query())
    return result


def predict_labels(true_labels, seed=0):
    """Return a prediction for each of `true_labels`, with the errors of CONFUSIONS."""
    rng = np.random.default_rng(seed)
    rows = [CONFUSIONS.get(label, {label: 50}) for label in true_labels]
    return [str(rng.choice(list(row), p=np.divide(list(row.values()), 50))) for row in rows]


def write_day(state_dir, labels, start_s=0, duration_s=DAY_S, error_rates=ERROR_RATES, model_name="m", source="a"):
    """Store segments of equal length. A label is a genre, "speech", or "" for music with no genre."""
    state_dir.mkdir(exist_ok=True)
    times = (DAY_START_S + start_s + np.linspace(0, duration_s, len(labels) + 1)).round(3).tolist()
    spans = []
    with closing(connect_history(state_dir, write=True)) as database, database:
        insert_model(database, make_model(CONFUSIONS, error_rates=error_rates, name=model_name))
        for label, start, end in zip(labels, times, times[1:], strict=False):
            genres = [] if label in ("speech", "") else [label]
            fields = {"kind": "speech" if label == "speech" else "music", "scores": dict.fromkeys(genres, 0.6)}
            segment = make_segment(start, end, *genres, model=model_name, source=source, **fields)
            spans += insert_segment(database, segment_to_span(segment))
    return spans


def make_range(start_s, end_s):
    return Query(since=NOON + DAY_START_S + start_s, until=NOON + DAY_START_S + end_s)
