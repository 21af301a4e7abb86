"""Tests of the HTTP API, its access control, and the live state that it derives from events."""

import itertools
import json
import random
import socket
import time
import urllib.parse
import urllib.request
from contextlib import closing

import pytest
from aiohttp import web
from aiohttp.test_utils import make_mocked_request
from prometheus_client.parser import text_string_to_metric_families

from streamgenre import Change, Segment, Status, Window
from streamgenre.history.schema import HISTORY_FILE_NAME, Span
from streamgenre.model.serialization import load_model
from streamgenre.output.colours import COLOURS, get_colour
from streamgenre.reports.audits import read_audit
from streamgenre.settings import Config, Source
from streamgenre.sinks.base import DaemonHealth, SinkHealth
from streamgenre.web.access import ACCESS_POLICY_KEY, AccessDeniedError, AccessPolicy, require_write_access
from streamgenre.web.filter import SourceFilter
from streamgenre.web.sink import MAX_QUEUED_EVENT_COUNT, WebSink
from streamgenre.web.sse import MAX_UNSENT_EVENT_COUNT, SseClient, SseClients
from streamgenre.web.state import LiveState
from streamgenre.web.view_models import build_segment_list, build_source_card, build_timeline, get_open_spans
from tests.support import find_free_port, run_cli, wait_until
from tests.support.daemon import Daemon, Subscriber
from tests.support.page import (
    MARKUP_TITLE,
    MUSIC_SOURCE,
    TOKEN,
    draw_sample_audit,
    get_json,
    import_rotation,
    import_sample_history,
    post_json,
)

GENRES = ("jazz", "rock", "metal", "hard rock", "hip-hop")
HISTORY_PATHS = (
    "/api/history",
    "/api/tracks",
    "/api/report",
    "/page/tracks",
    "/page/review",
    "/page/airtime",
    "/page/timelines",
)


@pytest.fixture
def start_sink(tmp_path, exit_stack):
    """Return a function that starts a WebSink on an imported history, and returns it with an HTTP client."""

    def start_web_sink(**settings):
        client = Daemon(tmp_path)
        import_sample_history(client.state_dir)
        config = Config(sources=(Source(name="fm", location="fm.mp3"),), http=client.http, **settings)
        sink = exit_stack.enter_context(closing(WebSink(config, client.state_dir)))
        sink.update_health(DaemonHealth(genres=GENRES))
        return sink, client

    return start_web_sink


def get_last_segment_id(client, **headers):
    return get_json(client, "/api/history?source=logger", **headers)["rows"][-1]["id"]


def read_sse_event(stream):
    return json.loads(next(line for line in stream if line.startswith(b"data: ")).removeprefix(b"data: "))


def make_change(start, *genres, source="fm", confidence=0.5, **fields):
    labels = {"kind": "music", "genres": list(genres), "confidence": confidence, **fields}
    return Change(source=source, start=start, at=start + 3, start_time=1000 + start, time=1003 + start, **labels)


def make_window(*genres):
    return Window(source="fm", start=0, end=1, kind="music", genres=list(genres), scores={"jazz": 0.5}, level_db=-20)


def make_live_source(*events, name="fm"):
    state = LiveState([name])
    state.apply_events([Status(source=name, state="live"), *events])
    return state.sources[name]


def test_daemon_serves_events_sources_scores_and_metrics(live_daemon, exit_stack):
    subscriber = exit_stack.enter_context(closing(Subscriber(live_daemon.endpoint)))
    subscriber.wait_for_event("status")
    idle_socket = exit_stack.enter_context(socket.create_connection(("127.0.0.1", int(live_daemon.http.split(":")[1]))))
    idle_socket.sendall(b"GET /api/events HTTP/1.1\r\nHost: localhost\r\n\r\n")  # A client that never reads.
    query = urllib.parse.urlencode({"type": "segment", "source": MUSIC_SOURCE})
    with urllib.request.urlopen(f"http://{live_daemon.http}/api/events?{query}", timeout=30) as stream:
        sse_event = read_sse_event(stream)
    assert sse_event == subscriber.wait_for_event("segment", source=MUSIC_SOURCE, seq=sse_event["seq"])
    rows = {row["source"]: row for row in get_json(live_daemon, "/api/sources")["sources"]}
    assert (rows[MUSIC_SOURCE]["state"], rows[MUSIC_SOURCE]["title"], rows[MUSIC_SOURCE]["kind"]) == (
        "live",
        MARKUP_TITLE,
        "music",
    )
    assert (rows["gone"]["state"], rows["gone"]["playing"], rows["gone"]["level_db"]) == ("lost", None, None)
    scores = get_json(live_daemon, "/api/scores?source=jazzfm")
    assert len(scores["scores"]["rock"]) == len(scores["times"]) > 0
    assert get_json(live_daemon, "/api/colours")["metal"] == get_colour("metal")

    wait_until(lambda: get_json(live_daemon, "/api/sources")["alerts"])
    text = live_daemon.http_get("/metrics")[1]
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    values = {(sample.name.removeprefix("streamgenre_"), *sample.labels.values()): sample.value for sample in samples}
    assert values["source_state", MUSIC_SOURCE, "live"] == values["alert", "", "lost", "gone"] == 1
    assert values["sink_dropped_total", "page"] == 0
    assert "hunter2" not in text


def test_report_endpoint_matches_the_report_command(start_sink):
    _, client = start_sink()
    parameters = {
        "since": "2020-01-01",
        "until": "2040-01-01",
        "by": "month",
        "days": "mon-sun",
        "hours": "00:00-24:00",
    }
    options = itertools.chain.from_iterable((f"--{name}", value) for name, value in parameters.items())
    cli_output = run_cli("report", "--state-dir", client.state_dir, "--format", "json", *options).stdout
    body = get_json(client, f"/api/report?{urllib.parse.urlencode(parameters)}")
    assert body == json.loads(cli_output)
    assert body["rows"] and "logger" in body["coverage"]


def test_genre_names_are_normalized_and_typos_get_a_suggestion(start_sink):
    _, client = start_sink()
    assert [row["title"] for row in get_json(client, "/api/history?genre=Heavy+Metal")["rows"]] == ["song 0"]
    assert "did you mean 'jazz'" in get_json(client, "/api/history?genre=jaz")["warning"]
    assert "did you mean 'logger'" in get_json(client, "/api/report?source=loger")["warning"]
    assert "did you mean 'jazz'" in client.http_get("/api/events?genre=jaz")[1]


def test_event_stream_is_filtered_by_genre(start_sink):
    sink, client = start_sink()
    with urllib.request.urlopen(f"http://{client.http}/api/events?genre=Hip+Hop", timeout=30) as stream:
        sink.send_events(
            [Status(source="fm", state="live"), make_change(0, "jazz"), make_window("rock"), make_change(9, "hip-hop")]
        )
        assert read_sse_event(stream) == make_change(9, "hip-hop").to_dict()


def test_bad_requests_get_a_4xx_and_log_no_traceback(start_sink, caplog):
    _, client = start_sink()
    for endpoint in ("history?since=soon", "history?limit=0", "history?sorce=a", "report?by=year", "report?tz=../x"):
        assert client.http_get(f"/api/{endpoint}")[0] == 400
    assert client.http_get("/api/history?" + "genre=jazz&" * 70_000)[0] in (0, 400)
    for path, name in itertools.product(HISTORY_PATHS, ("genre", "source", "kind")):
        long_query = "&".join(f"{name}=x{number}" for number in range(1010))
        assert client.http_get(f"{path}?{long_query}")[0] in (200, 400)

    names = ("source", "genre", "kind", "since", "until", "tz", "days", "hours", "by", "limit", "id", "filter")
    values = ("", "logger", "%00", "%ff", "%ed%a0%80", "-1", "9" * 30, "999999999w", "0001-01-01", "9999-12-31", "nan")
    values += ("hour", "%2B23:59", "%22", "logger@1", "logger@%C2%B2", "x" * 5000, "24:00-00:00", "sun-mon")
    paths = (*HISTORY_PATHS, "/api/scores", "/api/excerpt", "/page/present")
    rng = random.Random(0)
    for _ in range(500):
        query = "&".join(f"{rng.choice(names)}={rng.choice(values)}" for _ in range(rng.randint(1, 3)))
        url = f"{rng.choice(paths)}?{query}"
        assert client.http_get(url)[0] in (200, 400, 404), url

    segment_id = get_last_segment_id(client)
    invalid_corrections = [
        b"",
        b"[" * 5000,
        b"\xff",
        {},
        {"id": "x"},
        {"id": segment_id, "kind": "outage"},
        {"id": "\ud800@1"},
    ]
    invalid_corrections += [{"id": segment_id, "genres": [name]} for name in ("", "\0", "x" * 100)]
    assert {post_json(client, "/api/correct", body)[0] for body in invalid_corrections} == {400}
    assert post_json(client, "/api/undo", {"id": segment_id})[0] == 400
    assert client.http_get("/static/../server.py")[0] in (403, 404)
    assert not [record for record in caplog.records if record.exc_info]


def test_corrupt_history_returns_503_but_live_state_is_served(start_sink):
    sink, client = start_sink()
    sink.send_events([Status(source="fm", state="live"), make_change(time.time() - 1010, "jazz")])
    segment_id = get_last_segment_id(client)
    path = client.state_dir / HISTORY_FILE_NAME
    path.write_bytes(path.read_bytes()[:4096].ljust(path.stat().st_size, b"\xa5"))
    for url in ("/api/history", "/api/report", "/page/review", "/page/airtime?source=fm", "/page/choices"):
        status, text = client.http_get(url)
        assert status == 503 and json.loads(text)["error"]
    assert post_json(client, "/api/correct", {"id": segment_id})[0] == 503
    wait_until(lambda: get_json(client, "/page/present")["sources"][0]["labels"])
    body = get_json(client, "/page/timelines?source=fm")
    assert body["problem"] and body["timelines"][0][0]["labels"] == ["jazz"]


def test_live_state_lists_sink_history_and_stall_errors(start_sink):
    sink, client = start_sink()
    assert get_json(client, "/page/present")["problems"] == []
    failing_sink = SinkHealth("mqtt", dropped_count=3, error="refused")
    sink.update_health(DaemonHealth(history_error="disk full", sinks=(failing_sink,), check_time=time.monotonic() - 60))
    mqtt_problem, history_problem, stall_problem = get_json(client, "/page/present")["problems"]
    assert "mqtt" in mqtt_problem and "disk full" in history_problem and "stalled" in stall_problem
    assert 'streamgenre_sink_dropped_total{sink="mqtt"} 3.0' in client.http_get("/metrics")[1]


def test_overload_fails_the_health_check_until_it_ends(start_sink):
    sink, client = start_sink()
    for is_overloaded, expected_status in ((True, 503), (False, 200)):
        sink.update_health(DaemonHealth(is_analyzing=True, is_overloaded=is_overloaded))
        status, text = client.http_get("/healthz")
        assert (status, json.loads(text)["overloaded"]) == (expected_status, is_overloaded)
        assert f"streamgenre_overloaded {float(is_overloaded)}" in client.http_get("/metrics")[1]
        assert ("overloaded" in str(get_json(client, "/page/present")["problems"])) == is_overloaded


def test_token_and_host_are_checked_on_every_path(start_sink):
    _, client = start_sink(http_token=TOKEN, http_hosts=("radio.example",))
    bearer = {"Authorization": f"Bearer {TOKEN}"}
    segment_id = get_last_segment_id(client, **bearer)
    excerpt_path = f"/api/excerpt?id={segment_id}"
    for path in ("/", "/api/sources", "/metrics", "/api/events", "/page/present", excerpt_path, "/?token=%C3%A9"):
        assert client.http_get(path)[0] == 401
    for host in ("evil.example", "127.0.0.1.evil.example", "localhost.evil.example:80"):
        assert client.http_get(excerpt_path, Host=host, **bearer)[0] == 403
    assert client.http_get(excerpt_path, Range="bytes=0-3", **bearer) == (206, "RIFF")
    assert client.http_get("/api/excerpt?id=logger@1", **bearer)[0] == 404
    remote_headers = {"Host": "radio.example", "Origin": "https://radio.example"}
    assert post_json(client, "/api/correct", {"id": segment_id}, **remote_headers)[0] == 401
    assert post_json(client, "/api/correct", {"id": segment_id}, **remote_headers, **bearer)[0] == 200
    assert post_json(client, "/api/undo", {"id": segment_id}, Origin="https://evil.example", **bearer)[0] == 403


def test_writes_require_same_origin_and_a_token_if_remote(start_sink):
    _, client = start_sink(public_http=True, http_hosts=("radio.example",))
    correction = {"id": get_last_segment_id(client), "genres": ["jazz"]}
    rejected_headers = [
        {"Origin": origin} for origin in (None, "null", "http://evil.example", f"http://127.0.0.1:{find_free_port()}")
    ]
    rejected_headers += [{"Host": "radio.example", "Origin": "http://radio.example"}, {"X-Forwarded-For": "192.0.2.1"}]
    for headers in rejected_headers:
        assert post_json(client, "/api/correct", correction, **headers)[0] == 403, headers
    assert post_json(client, "/api/correct", correction, **{"Content-Type": "text/plain"})[0] == 405
    assert not any(row["corrected"] for row in get_json(client, "/api/history", Host="radio.example")["rows"])
    assert post_json(client, "/api/correct", correction)[0] == 200


def test_tracks_are_listed_by_source_and_range_as_by_the_command(start_sink):
    _, client = start_sink()
    import_rotation(client.state_dir)

    def list_play_counts(parameters):
        return [(row["track_id"], row["play_count"]) for row in get_json(client, f"/api/tracks?{parameters}")["rows"]]

    command_output = run_cli("tracks", "--state-dir", client.state_dir, "--format", "json").stdout
    assert get_json(client, "/api/tracks") == {"rows": json.loads(command_output), "truncated": False}
    assert list_play_counts("") == [(1, 3), (3, 2), (4, 2), (2, 1)]
    assert list_play_counts("source=north&limit=1") == [(1, 2)]
    assert list_play_counts("since=20m") == [(1, 1)]
    assert [row["track_id"] for row in get_json(client, "/page/tracks?playable=true")["segments"]] == [1]
    assert [row["source"] for row in get_json(client, "/api/history?track_id=1")["rows"]] == ["north", "north", "south"]
    assert {client.http_get(f"/api/history?track_id={text}")[0] for text in ("x", "0", "9" * 30)} == {400}


def test_a_correction_reports_its_play_count_and_can_be_limited_to_one_play(start_sink):
    _, client = start_sink()
    import_rotation(client.state_dir)

    def read_plays(*names):
        return [tuple(map(row.get, names)) for row in get_json(client, "/api/history?track_id=1")["rows"]]

    def post_write(action, **fields):
        status, text = post_json(client, f"/api/{action}", {"id": read_plays("id")[0][0], **fields})
        return json.loads(text)["play_count"] if status == 200 else status

    assert post_write("correct", category="advert", this_play=True) == 1
    assert post_write("correct", title="Band - Song") == 3
    assert read_plays("category", "title") == [("advert", "Band - Song"), *[("song", "Band - Song")] * 2]
    assert {post_write("correct", title=title) for title in ("x" * 301, "a\x1bb", 7)} == {400}
    assert post_write("undo", this_play=True) == 1
    assert read_plays("category", "title") == [("song", "Band - Song")] * 3
    assert post_write("undo") == 3
    assert read_plays("title") == [(None,)] * 3


def test_an_audit_answer_applies_to_the_track_and_is_undone_at_once(start_sink):
    _, client = start_sink()
    import_rotation(client.state_dir)
    audit = draw_sample_audit(client.state_dir, count=12)
    item = {"audit": audit.id, "id": next(item.span.id for item in audit.items if item.span.track_id == 1)}
    view = json.loads(post_json(client, "/page/audit/answer", item | {"genres": ["jazz"]})[1])
    assert view["current"].keys() == {"id", "source", "time", "caption"}
    assert [row["genres"] for row in get_json(client, "/api/history?track_id=1")["rows"]] == [["jazz"]] * 3
    assert json.loads(post_json(client, "/page/audit/undo", item)[1])["answered_count"] == 0


def test_audit_writes_have_the_access_rules_of_corrections(start_sink):
    _, client = start_sink(public_http=True, http_hosts=("radio.example",))
    audit = draw_sample_audit(client.state_dir)
    item = {"audit": audit.id, "id": audit.items[0].span.id}
    bodies = {"answer": item | {"kind": "speech"}, "skip": item, "undo": item, "unskip": {"audit": audit.id}}
    bodies["extend"] = {"audit": audit.id, "item_count": 1}
    remote_headers = {"Host": "radio.example", "Origin": "http://radio.example"}
    for action, body in bodies.items():
        for headers in ({"Origin": None}, {"Origin": "http://evil.example"}, remote_headers):
            assert post_json(client, f"/page/audit/{action}", body, **headers)[0] == 403
    invalid_answers = [item, item | {"genres": []}, item | {"category": "x"}, item | {"id": "a@1", "kind": "speech"}]
    invalid_answers += [item | {"audit": audit_id, "kind": "speech"} for audit_id in (99, 2**70)]
    assert {post_json(client, "/page/audit/answer", body)[0] for body in invalid_answers} == {400}
    assert read_audit(client.state_dir, audit.id) == audit


def test_audit_view_has_no_model_labels_and_offers_the_quotas_genres(start_sink):
    _, client = start_sink()
    assert get_json(client, "/page/audit") == {"audit": None}
    audit = draw_sample_audit(client.state_dir, genre="zydeco", count=2)
    view = get_json(client, "/page/audit")["audit"]
    assert view["current"].keys() == {"id", "source", "time", "caption"}
    assert view["choices"]["genres"][-1] == "zydeco" and "music" not in view["choices"]["kinds"]
    status, text = post_json(client, "/page/audit/extend", {"audit": audit.id, "item_count": 2})
    assert (status, json.loads(text)["item_count"]) == (200, 4)
    assert post_json(client, "/page/audit/extend", {"audit": audit.id, "item_count": 4})[0] == 400


def test_audit_undo_reverts_the_latest_answer_when_a_later_item_was_answered_earlier(start_sink):
    _, client = start_sink()
    audit = draw_sample_audit(client.state_dir)
    segment_ids = [item.span.id for item in audit.items]
    post_json(client, "/api/correct", {"id": segment_ids[1], "genres": ["rock"]})
    _, text = post_json(client, "/page/audit/answer", {"audit": audit.id, "id": segment_ids[0], "genres": ["jazz"]})
    view = json.loads(text)
    assert (view["previous"]["id"], view["current"]["id"]) == (segment_ids[0], segment_ids[2])


def test_excerpt_ranges_and_times_are_validated(start_sink):
    _, client = start_sink()
    path = f"/api/excerpt?id={get_last_segment_id(client)}"
    assert client.http_get(f"{path}&time=1.5", Range="bytes=8-11") == (206, "WAVE")
    assert client.http_get(path, Range="bytes=9999999-")[0] == 416
    assert client.http_get(f"{path}&time=nan")[0] == 400


def test_public_server_without_a_token_rejects_local_writes():
    application = web.Application()
    application[ACCESS_POLICY_KEY] = AccessPolicy(
        token=None, allowed_hosts=(), cookie_name="", is_bound_to_loopback=False
    )
    headers = {"Host": "127.0.0.1:8556", "Origin": "http://127.0.0.1:8556"}
    with pytest.raises(AccessDeniedError, match="http_token"):
        require_write_access(make_mocked_request("POST", "/api/correct", headers, app=application))


def test_now_playing_follows_the_open_segment_and_not_the_windows():
    source = make_live_source(
        make_change(0, "rock"), make_window("jazz"), make_change(0, "blues", confidence=0.8), make_window("folk")
    )
    card = build_source_card(source, ())
    assert (card.labels, card.confidence, card.level_db) == (["blues"], 0.8, -20)
    source.apply_event(Status(source="fm", state="lost", detail="refused"))
    card = build_source_card(source, ())
    assert (card.labels, card.confidence, card.level_db, card.note) == ([], None, None, "refused")


def test_timeline_concatenates_stored_and_open_spans_without_overlap():
    def get_blocks(source, *stored_spans):
        blocks = build_timeline(stored_spans, get_open_spans(source, 1100), playable_ids=())
        return [(block["labels"][0], block["start_time"], block["end_time"], bool(block["id"])) for block in blocks]

    source = make_live_source(make_change(0, "rock"), make_change(60, "jazz"))
    assert get_blocks(source) == [("rock", 1000, 1060, False), ("jazz", 1060, 1100, False)]
    rock = Span("fm", 1000, 1060, "music", '["rock"]')
    expected_blocks = [("rock", 1000, 1060, True), ("jazz", 1060, 1100, False)]
    assert get_blocks(source, rock) == expected_blocks  # A segment is stored just before its event arrives.
    source.apply_event(Segment(source="fm", start=0, end=60, kind="music", genres=["rock"], scores={}, model=""))
    assert get_blocks(source, rock) == expected_blocks
    source.apply_event(Status(source="fm", state="lost", since=1066))
    assert get_blocks(source, rock, Span("fm", 1060, 1095, "outage")) == [
        expected_blocks[0],
        ("outage", 1060, 1100, False),
    ]


def test_a_matched_track_stays_on_the_card_and_the_timeline_across_the_models_boundary():
    source = make_live_source(
        make_change(0, "rock", track_id=1, category="song", title="Band - Song"),
        make_change(50, track_id=2, category="advert", title="Soap"),
    )

    def get_blocks():
        blocks = build_timeline((), get_open_spans(source, 1100), playable_ids=())
        return [(*block["labels"], block["category"], block["title"]) for block in blocks]

    assert get_blocks() == [("rock", "song", "Band - Song"), ("advert", "advert", "Soap")]
    source.apply_event(Segment(source="fm", start=0, end=60, kind="music", genres=["rock"], scores={}, model=""))
    assert get_blocks() == [("advert", "advert", "Soap")]
    card = build_source_card(source, ())
    assert (card.labels, card.note) == (["advert"], "Soap")


def test_only_the_latest_pending_segment_is_open():
    open_spans = [Span("fm", 0, 60, "music", open=True), Span("fm", 60, 70, "music", open=True)]
    views = build_segment_list(open_spans, playable_ids=())
    assert [(view["start_time"], view["open"], view["id"]) for view in views] == [(60, True, None), (0, False, None)]


@pytest.mark.parametrize(
    ("filter_text", "expected_sources", "expected_note"),
    [
        ("", ["jazzfm", "Soho"], ""),
        ("JAZZ", ["Soho"], '1 of 2 sources: jazz now. To search names, type "JAZZ" in quotes.'),
        ("“jazz”", ["jazzfm"], '1 of 2 sources: "jazz" in the name or title.'),
        ("heavy metal, fm", ["jazzfm"], '1 of 2 sources: metal now, "fm" in the name or title.'),
        ("hard rock", [], "No source matches: hard rock now."),
        ("dead air", [], "No source matches: dead air now."),
        ("hiphopp", [], "No source matches: \"hiphopp\" in the name or title; did you mean 'hip-hop'?"),
    ],
)
def test_source_filter_matches_and_describes_its_terms(filter_text, expected_sources, expected_note):
    playing = {"jazzfm": ("rock", "metal"), "Soho": ("jazz",)}
    cards = [
        build_source_card(make_live_source(make_change(0, *genres, source=name), name=name), ())
        for name, genres in playing.items()
    ]
    source_filter = SourceFilter(filter_text, GENRES)
    matches = list(filter(source_filter.matches_card, cards))
    assert [card.source for card in matches] == expected_sources
    assert source_filter.describe_result(matches, cards) == expected_note


def test_live_state_lists_only_configured_sources():
    state = LiveState(["a", "b"])
    state.apply_events([Status(source="b", state="live")])
    state.set_sources(["b", "c"])
    state.apply_events([Status(source="a", state="ended", ending="removed")])
    assert {name: source.status.state for name, source in state.sources.items()} == {"b": "live", "c": "connecting"}


def test_queues_are_bounded_and_drops_are_counted(start_sink):
    events = [Status(source="fm", state="live")] * (MAX_QUEUED_EVENT_COUNT + 7)
    sink, _ = start_sink()
    sink.send_events(events)
    assert sink.get_health().dropped_count == 7
    sse_clients = SseClients(LiveState([]))
    sse_clients.clients.add(SseClient((), (), ()))
    sse_clients.send_events(events)
    assert (sse_clients.clients, sse_clients.dropped_count) == (set(), MAX_UNSENT_EVENT_COUNT + 1)


def test_every_label_has_a_unique_colour():
    labels = {*load_model(None).labels, *COLOURS, "zydeco", "salsa", "música 🎷"}
    assert len(set(map(get_colour, labels))) == len(labels)
