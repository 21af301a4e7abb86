"""Correcting stored segments."""

import json
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from streamgenre.errors import ConfigError
from streamgenre.excerpts.store import ExcerptStore, SegmentFeatures
from streamgenre.history import corrections
from streamgenre.history.query import Query, query_spans
from streamgenre.history.schema import format_segment_id
from streamgenre.history.track_query import query_review_queue
from streamgenre.history.writer import HistoryWriter
from tests.support import run_cli_failure
from tests.support.history import (
    HOUR_S,
    NOON,
    make_outage,
    make_segment,
    read_timeline,
    run_json_query,
    run_query,
    write_history,
)
from tests.test_stored import restore_dump

FIRST_SEGMENT_ID = format_segment_id("a", NOON + 0.25)


@pytest.fixture
def state_dir(tmp_path):
    segments = [
        make_segment(0.25, 60.5, "jazz", confidence=0.5),
        make_segment(60.5, 120, "pop", confidence=0.9),
        make_segment(120, 180, "folk"),
        make_segment(180, 240),
        make_segment(240, 300, kind="speech"),
    ]
    return write_history(tmp_path, segments, [make_outage(300, 360)], drafts=[make_segment(360, 400, "pop")])


def test_a_correction_overrides_the_prediction_until_it_is_undone(state_dir):
    def run_correct(*options):
        row = json.loads(run_query("correct", state_dir, FIRST_SEGMENT_ID, "--format", "jsonl", *options))
        return row["kind"], row["genres"], row["model_genres"]

    assert run_correct("--genre", "Heavy Metal,hiphop") == ("music", ["rock", "metal", "hip-hop"], ["jazz"])
    assert [row["id"] for row in run_json_query("history", state_dir, "--genre", "metal")] == [FIRST_SEGMENT_ID]
    with closing(HistoryWriter(state_dir)) as writer:
        assert writer.read_events("a", "segment", 0, 1)[0].genres == ["jazz"]
    assert run_correct("--kind", "speech") == ("speech", [], ["jazz"])
    assert run_correct("--undo")[1] == ["rock", "metal", "hip-hop"]
    assert run_correct("--undo") == ("music", ["jazz"], None)
    assert "no correction" in run_cli_failure("correct", "--state-dir", state_dir, FIRST_SEGMENT_ID, "--undo")


def test_at_selects_a_segment_by_its_displayed_start_time(state_dir):
    assert "corrected from pop" in run_query(
        "correct", state_dir, "--source", "a", "--at", "2026-03-29 12:01:00", "--genre", "soul"
    )
    for offset_s, message in [(330, "no segment"), (370, "still open"), (HOUR_S, "no segment")]:
        assert message in run_cli_failure(
            "correct", "--state-dir", state_dir, "--source", "a", "--at", NOON + offset_s, "--confirm"
        )


def test_review_lists_the_least_confident_first(state_dir):
    assert [item.span.genres for item in query_review_queue(state_dir, Query(), 9)] == [
        "[]",
        '["jazz"]',
        '["pop"]',
        '["folk"]',
    ]
    assert FIRST_SEGMENT_ID in run_query("correct", state_dir, "--review")
    assert "confirmed" in run_query("correct", state_dir, FIRST_SEGMENT_ID, "--confirm")
    assert FIRST_SEGMENT_ID not in run_query("correct", state_dir, "--review")


def test_a_correction_keeps_its_features_after_retention_and_excerpt_deletion(state_dir):
    ExcerptStore(state_dir).add_features("a", NOON + 0.25, SegmentFeatures("space", np.array([1, 2], np.float32)))
    corrections.correct_segment(state_dir, FIRST_SEGMENT_ID, genres=["Zouk"], allow_new=True)
    ExcerptStore(state_dir, limit_mb=0).enforce_size_limit()
    corrections.correct_segment(state_dir, FIRST_SEGMENT_ID, genres=["zouk", "latin"])
    with closing(HistoryWriter(state_dir)) as writer:
        writer.delete_expired(NOON + HOUR_S)
    (corrected_segment,) = corrections.list_corrected_segments(state_dir)
    assert (corrected_segment.genres, corrected_segment.feature_identity, corrected_segment.features.tolist()) == (
        ("zouk", "latin"),
        "space",
        [1, 2],
    )
    assert read_timeline(state_dir) == [(0.25, 60.5, "music")]


@pytest.mark.parametrize(
    ("segment_id", "fields", "message"),
    [
        (FIRST_SEGMENT_ID, {"genres": ["jaz"]}, "did you mean 'jazz'"),
        (FIRST_SEGMENT_ID, {"genres": ["a\nb"], "allow_new": True}, "printable"),
        (FIRST_SEGMENT_ID, {"genres": ["speech"], "allow_new": True}, "cannot be"),
        (FIRST_SEGMENT_ID, {"kind": "speech", "genres": ["jazz"]}, "only music"),
        (FIRST_SEGMENT_ID, {"kind": "outage"}, "not one of"),
        (format_segment_id("a", NOON + 300), {}, "no segment"),
        ("a@" + "9" * 99, {}, "no segment"),
        ("\udcff@1", {}, "no segment"),
    ],
)
def test_an_invalid_correction_changes_nothing(state_dir, segment_id, fields, message):
    with pytest.raises(ConfigError, match=message):
        corrections.correct_segment(state_dir, segment_id, **fields)
    assert corrections.list_corrected_segments(state_dir) == []


def test_genres_in_schema_1_spans_are_accepted(tmp_path):
    with closing(sqlite3.connect(restore_dump("history-1.sql", tmp_path / "history.sqlite"))) as database, database:
        database.execute("UPDATE spans SET genres = ? WHERE kind = 'music'", ['["rap", "schlager"]'])
    music_span = next(iter(query_spans(tmp_path, Query())))
    corrected = json.loads(
        run_query("correct", tmp_path, music_span.id, "--genre", "schlager,rap", "--format", "jsonl")
    )
    assert corrected["genres"] == ["schlager", "rap"]
