"""Builds test histories. Times are in seconds after NOON, on a day when the clocks in Paris went forward."""

import json
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from zoneinfo import ZoneInfo

from streamgenre import Segment, load_model
from streamgenre.history.query import Query, query_spans
from streamgenre.history.schema import Span
from streamgenre.history.writer import HistoryWriter
from tests.support import run_cli

PARIS = ZoneInfo("Europe/Paris")
NOON = datetime(2026, 3, 29, 12, tzinfo=PARIS).timestamp()  # A Sunday.
HOUR_S = 3600


def make_segment(start, end, *genres, kind="music", source="a", model="m", scores=None, **fields):
    times = {"start": 0, "end": end - start, "start_time": NOON + start, "end_time": NOON + end, "time": NOON + end}
    return Segment(source=source, kind=kind, genres=list(genres), scores=scores or {}, model=model, **times, **fields)


def make_model(labels, taxonomy=None, error_rates=None, name="m"):
    """Return a model with the fields that a history stores. It cannot label audio."""
    return replace(load_model(), name=name, labels=tuple(labels), taxonomy=taxonomy or {}, error_rates=error_rates)


def make_outage(start, end, source="a"):
    return Span(source, NOON + start, NOON + end, "outage")


def add_event(writer, event):
    """Assign `event` the next `seq` of its topic and add it, as the daemon does."""
    event.seq = writer.get_counters().get(event.topic, 0) + 1
    writer.set_counter(event.topic, event.seq)
    writer.add_event(event)
    return event


def write_history(state_dir, events, outages=(), drafts=()):
    state_dir.mkdir(exist_ok=True)
    with closing(HistoryWriter(state_dir)) as writer:
        for event in events:
            add_event(writer, event)
        for outage in outages:
            writer.set_outage(outage)
        for draft in drafts:
            writer.set_drafts(draft.source, [draft])
    return state_dir


def read_timeline(state_dir):
    """Return each stored span's start, end and kind."""
    return [(span.start_time - NOON, span.end_time - NOON, span.kind) for span in query_spans(state_dir, Query())]


def run_query(command, state_dir, *options, **keywords):
    """Return the stdout of `command` for the history in `state_dir`, in Paris time."""
    return run_cli(command, "--state-dir", state_dir, "--tz", "Europe/Paris", *options, **keywords).stdout


def run_json_query(command, state_dir, *options, **keywords):
    return json.loads(run_query(command, state_dir, "--format", "json", *options, **keywords))
