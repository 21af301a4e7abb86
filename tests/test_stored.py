"""Opens a file of each released format. All must stay readable, so files in tests/stored never change."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from streamgenre import Labeler, load_model
from streamgenre.annotate.excerpts import Excerpt
from streamgenre.annotate.votes import VoteStore
from streamgenre.excerpts.names import format_stem
from streamgenre.history.corrections import correct_segment
from streamgenre.history.query import Query, query_spans
from streamgenre.history.writer import HistoryWriter
from streamgenre.training.datasets.corrections import read_corrections
from tests.support import synthesis
from tests.support.history import make_segment, write_history

STORED_DIRECTORY = Path(__file__).with_name("stored")


def restore_dump(name, path):
    """Create a database at `path` from the SQL dump `name`."""
    with closing(sqlite3.connect(path)) as database:
        database.executescript((STORED_DIRECTORY / name).read_text(encoding="utf-8"))
    return path


def test_model_format_1_loads_with_every_predictor_type():
    vector = np.linspace(2, -1, 62)[None] * np.resize([1, -1, 0.2], 62)
    expected = (["a", "a1", "c"], {"a": 0.928, "b": 0.17, "c": 0.514, "a1": 0.581, "a2": 0.228}, 0.928)
    assert load_model(STORED_DIRECTORY / "model-1.sgm").predict_genres(vector) == [expected]


def test_model_format_2_loads_with_both_networks():
    labeler = Labeler(STORED_DIRECTORY / "model-2.sgm", windows=False)
    segment = (labeler.push(0.01 * np.sin(np.arange(9 * 16000) ** 2 * 1e-6)) + labeler.close())[-1]
    assert (segment.genres, segment.scores, segment.confidence) == (["b"], {"a": 0.047, "b": 0.857, "a1": 0.047}, 0.992)


def test_history_schema_1_opens(tmp_path):
    restore_dump("history-1.sql", tmp_path / "history.sqlite")
    with closing(HistoryWriter(tmp_path)) as writer:
        (segment,) = writer.read_events("a", "segment", 0, 10)
        assert (segment.genres, segment.title, writer.get_counters()) == (["rock", "punk"], "Björk", {"segment/a/": 1})
    assert [(span.kind, span.end_time - span.start_time) for span in query_spans(tmp_path, Query())] == [
        ("music", 60),
        ("outage", 30),
    ]


def test_votes_schema_1_opens(tmp_path):
    votes = VoteStore(restore_dump("votes-1.sql", tmp_path / "votes.sqlite"))
    assert votes.get_genres() == ["jazz", "soul"] and votes.count_votes() == {Excerpt(2, "a.mp3", 40, 70): {"soul": 1}}


def test_correction_with_the_features_of_the_previous_bundled_model_is_a_training_example(tmp_path):
    """The stored file has the features that streamgenre-24-v3 computed for this piano."""
    labeler = Labeler(windows=False)
    segment = (labeler.push(synthesis.make_piano(30, seed=1)) + labeler.close())[-1]
    write_history(tmp_path, [make_segment(0, 30, "jazz")])
    (span,) = query_spans(tmp_path, Query())
    (tmp_path / "excerpts").mkdir(exist_ok=True)
    features_path = tmp_path / "excerpts" / f"{format_stem(span.source, span.start_time)}.stats"
    shutil.copy(STORED_DIRECTORY / "excerpt-2.stats", features_path)
    correct_segment(tmp_path, span.id)

    (vector,) = read_corrections(tmp_path, labeler.model, pytest.fail).values
    expected = labeler.get_feature_vector(segment)
    assert np.linalg.norm(vector - expected) < np.linalg.norm(labeler.model.background - expected, axis=1).min()
