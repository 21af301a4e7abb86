"""Fixtures and helpers for the tests of the live page and the HTTP API."""

import json
import shutil
import time
import urllib.request
from contextlib import closing

import pytest

from streamgenre import Segment
from streamgenre.excerpts.store import ExcerptStore
from streamgenre.history.import_writer import ImportWriter
from streamgenre.history.query import Query, query_spans
from streamgenre.reports.audits import draw_audit
from streamgenre.settings.schema import Config, Quota
from streamgenre.tracks.records import Play
from tests.support import ROOT, synthesis, wait_until
from tests.support.daemon import Daemon
from tests.support.stations import StationServer, insert_icy_titles, iter_paced_chunks, make_response_head

MARKUP_TITLE = '<img src=x onerror=alert(1)> =SUM(A1) "'
MUSIC_SOURCE = '<b>"x" & y'
TOKEN = "0123456789abcdef"
IMPORTED_SEGMENTS = [(["rock", "metal"], 0.9), (["jazz", "blues"], 0.3), (["rock"], 0.6), (["folk"], 0.1)]
"""The genres and confidence of each one-minute segment of the imported source."""


def import_sample_history(state_dir, source="logger"):
    """Store IMPORTED_SEGMENTS as consecutive segments that ended five minutes ago. The first has no excerpt."""
    first_start_time = round(time.time()) - 60 * len(IMPORTED_SEGMENTS) - 300
    with closing(ImportWriter(state_dir)) as writer:
        for index, (genres, confidence) in enumerate(IMPORTED_SEGMENTS):
            start = 60 * index
            times = {
                "start": start,
                "end": start + 60,
                "start_time": first_start_time + start,
                "end_time": first_start_time + start + 60,
            }
            labels = {"kind": "music", "genres": genres, "scores": {}, "confidence": confidence, "model": "test"}
            writer.add_segments([Segment(source=source, title=f"song {index}", **times, **labels)])
            if index:
                ExcerptStore(state_dir).add_audio(source, first_start_time + start, bytes(range(256)) * 500)


def import_plays(state_dir, source, plays, age_s=3600):
    """Store consecutive `plays`, each a track ID, a duration, a genre and its confidence. The first has an excerpt."""
    start_time = round(time.time()) - age_s
    with closing(ImportWriter(state_dir)) as writer:
        ExcerptStore(state_dir).add_audio(source, start_time, bytes(range(256)) * 500)
        for track_id, duration_s, genre, confidence in plays:
            end_time = start_time + duration_s
            times = {"start": 0, "end": duration_s, "start_time": start_time, "end_time": end_time}
            labels = {"kind": "music", "genres": [genre], "scores": {genre: confidence}, "confidence": confidence}
            writer.add_segments([Segment(source=source, model="test", **times, **labels)])
            writer.add_plays([Play(track_id, source, start_time, end_time, 0.0)])
            start_time = end_time


def import_rotation(state_dir):
    """Store three plays of the song 1, one of the song 2, and two each of the advert 3 and the jingle 4."""
    song, advert, jingle = (1, 200, "rock", 0.6), (3, 30, "pop", 0.2), (4, 8, "pop", 0.2)
    import_plays(state_dir, "north", [song, advert, jingle, (2, 200, "folk", 0.3), song, advert, jingle])
    import_plays(state_dir, "south", [song], age_s=600)


def draw_sample_audit(state_dir, genre="jazz", count=4):
    """Draw an audit of the history from `import_sample_history`, for a quota of at least 30%."""
    spans = list(query_spans(state_dir, Query()))
    config = Config(quotas=(Quota(name="<b>quota", genre=genre, at_least=0.3, per="month"),))
    return draw_audit(state_dir, config, Query(since=spans[0].start_time, until=spans[-1].end_time), count)


def get_json(daemon, path, **headers):
    status, text = daemon.http_get(path, **headers)
    assert status == 200, text
    return json.loads(text)


def post_json(daemon, path, payload, **headers):
    """Return the response's status and text. `Origin` defaults to the page's own, and a header of None is omitted."""
    headers = {"Content-Type": "application/json", "Origin": f"http://{daemon.http}"} | headers
    headers = {name: value for name, value in headers.items() if value}
    body = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
    request = urllib.request.Request(f"http://{daemon.http}{path}", body, headers)
    try:
        with urllib.request.urlopen(request, timeout=20) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def wait_until_serving(daemon):
    wait_until(lambda: daemon.http_get("/healthz")[0] in (200, 401))
    return daemon


@pytest.fixture(scope="session")
def speech_mp3():
    return synthesis.encode_mp3_stream(synthesis.make_speech(120))


@pytest.fixture(scope="module")
def live_daemon(tmp_path_factory, long_mp3, speech_mp3):
    """A daemon with the sources MUSIC_SOURCE, `jazzfm` (speech), `gone` (lost) and `logger` (imported)."""
    directory = tmp_path_factory.mktemp("daemon")
    shutil.copy(ROOT / "streamgenre/bundled.sgm", directory / "model.sgm")
    (directory / "settings.toml").write_text('model = "model.sgm"\n[[alerts]]\non = ["lost"]\nafter_s = 1')
    with closing(StationServer()) as server:
        music = make_response_head(icy_metaint=8000) + insert_icy_titles(long_mp3 * 5, 8000, {0: MARKUP_TITLE.encode()})
        sources = [
            f"{MUSIC_SOURCE}=" + server.add_route("/music", lambda _: iter_paced_chunks(music)),
            "jazzfm=" + server.add_route("/talk", lambda _: iter_paced_chunks(make_response_head() + speech_mp3 * 5)),
            "gone=" + server.get_url("/none?key=hunter2"),
        ]
        daemon = Daemon(directory, *sources, "--config", directory / "settings.toml", "--fixed-segments", 4, page=True)
        import_sample_history(daemon.state_dir)
        try:
            yield wait_until_serving(daemon.start())
        finally:
            daemon.stop()
    assert "Traceback" not in daemon.log_path.read_text()
