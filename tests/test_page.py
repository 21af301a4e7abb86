"""Tests of the live page, in real browsers against a real daemon."""

import json
import re
import signal
import threading
import urllib.parse

import pytest
from playwright.sync_api import expect

from streamgenre.excerpts.store import ExcerptStore
from streamgenre.output.colours import get_colour
from streamgenre.reports.audits import read_audit
from tests.support import run_cli, synthesis, wait_until
from tests.support.daemon import Daemon
from tests.support.page import (
    MARKUP_TITLE,
    MUSIC_SOURCE,
    TOKEN,
    draw_sample_audit,
    get_json,
    import_plays,
    import_rotation,
    import_sample_history,
    wait_until_serving,
)
from tests.support.stations import iter_paced_chunks, make_response_head

expect.set_options(timeout=30000)
PHONE_VIEWPORT = {"width": 360, "height": 640}


def open_page(tab, daemon, query=""):
    tab.goto(f"http://{daemon.http}/{query}")


def locate_card(tab, name):
    return tab.locator(".source", has=tab.get_by_role("link", name=name, exact=True))


def locate_segment_row(tab, title):
    return tab.locator(".segment", has_text=title)


def get_history_row(daemon, title):
    (row,) = (row for row in get_json(daemon, "/api/history?source=logger")["rows"] if row["title"] == title)
    return row


def fits_phone_width(tab):
    return tab.evaluate("document.documentElement.scrollWidth") <= PHONE_VIEWPORT["width"]


def test_front_page_shows_live_state_and_escapes_station_text(live_daemon, tab):
    open_page(tab, live_daemon)
    card = locate_card(tab, MUSIC_SOURCE)
    expect(card.locator(".state")).to_have_text("live")
    expect(card.locator(".title")).to_have_text(MARKUP_TITLE)
    expect(card.locator(".level")).to_contain_text("dB")
    expect(locate_card(tab, "jazzfm").locator(".now .chip")).to_have_text(["speech"])
    expect(locate_card(tab, "gone")).to_contain_text("404")
    expect(locate_card(tab, "gone").locator(".raised")).to_have_text("lost alert")
    expect(tab.locator("#alerts")).to_contain_text("gone: stream lost")
    expect(tab.locator("#recorded a")).to_have_text("logger")
    assert tab.locator("img, b").count() == 0
    assert "hunter2" not in tab.content()
    requested_urls = tab.evaluate("performance.getEntriesByType('resource').map((entry) => entry.name)")
    assert all(url.startswith(f"http://{live_daemon.http}/") for url in requested_urls)


def test_filter_matches_genres_kinds_and_states(live_daemon, tab):
    open_page(tab, live_daemon)
    names = tab.locator(".source .name")
    for filter_text, expected_name in {
        "speech": "jazzfm",
        "lost": "gone",
        "Music": MUSIC_SOURCE,
        '"jazz"': "jazzfm",
    }.items():
        tab.fill("#search", filter_text)
        expect(tab.locator("#filter-note")).to_contain_text(filter_text.lower())
        expect(names).to_have_text([expected_name])
    tab.fill("#search", "jazz speech")
    expect(names).to_have_count(0)
    expect(tab.locator("#filter-note")).to_contain_text("No source matches")


def test_reload_and_back_restore_filter_range_and_scroll_position(live_daemon, tab):
    tab.set_viewport_size({"width": 360, "height": 220})
    open_page(tab, live_daemon)
    tab.fill("#search", "live")
    tab.select_option("#span", "3600")
    expect(tab.locator(".source")).to_have_count(2)
    expect(tab.locator("#alerts")).to_be_visible()
    locate_card(tab, "jazzfm").scroll_into_view_if_needed()
    scroll_y = tab.evaluate("scrollY")
    assert scroll_y > 100

    def assert_state_restored():
        expect(tab.locator("#search")).to_have_value("live")
        expect(tab.locator("#span")).to_have_value("3600")
        wait_until(lambda: abs(tab.evaluate("scrollY") - scroll_y) < 40)  # A card's text may wrap differently by now.

    tab.reload()
    assert_state_restored()
    locate_card(tab, "jazzfm").get_by_role("link").click()
    tab.select_option("#range", "7d")
    tab.reload()
    expect(tab.locator("#range")).to_have_value("7d")
    tab.evaluate("history.back()")
    assert_state_restored()


@pytest.mark.parametrize("browser", ["chromium"], indirect=True)  # Seven windows of Firefox take too long to open.
def test_seven_tabs_do_not_exhaust_the_connection_limit(live_daemon, tab):
    tabs = [tab, *(tab.context.new_page() for _ in range(6))]
    for page in tabs:
        open_page(page, live_daemon, "?source=jazzfm")
        expect(page.locator(".state")).to_have_text("live")


def test_phone_layout_does_not_truncate_labels_and_shows_block_details(live_daemon, tab):
    tab.set_viewport_size(PHONE_VIEWPORT)
    open_page(tab, live_daemon, "?span=300")
    outage = locate_card(tab, "gone").locator(".block.hatched")
    expect(outage).to_have_css("background-color", "rgb({}, {}, {})".format(*bytes.fromhex(get_colour("outage")[1:])))
    outage.click()
    expect(locate_card(tab, "gone").locator(".explanation")).to_contain_text(re.compile("ongoing.*outage.*404"))
    assert set(locate_card(tab, "jazzfm").locator(".block").all_text_contents()) <= {"", "speech"}
    expect(tab.locator("#legend")).to_contain_text("speech")
    assert fits_phone_width(tab)


def test_source_page_shows_shares_that_count_each_second_once(live_daemon, tab):
    tab.set_viewport_size(PHONE_VIEWPORT)
    open_page(tab, live_daemon, "?source=logger&range=1h")
    expected_shares = ["rock50.0%2:00", "metal25.0%1:00", "folk25.0%1:00", "jazz25.0%1:00", "music100.0%4:00"]
    expect(tab.locator("#airtime .share")).to_have_text(expected_shares)
    expect(tab.locator("#airtime")).to_contain_text("6.7% of this range was monitored")
    expect(locate_segment_row(tab, "song 1")).to_contain_text("30% sure")
    assert fits_phone_width(tab)
    tab.select_option("#range", "custom")
    tab.fill("#until", "2020-01-01T00:00")
    expect(tab.locator("#segments-note")).to_contain_text("No segment")


def test_buttons_play_correct_and_undo_a_live_segment(live_daemon, tab):
    def has_playable_segment():
        segments = get_json(live_daemon, "/page/airtime?source=jazzfm")["segments"]
        return any(segment["excerpt"] for segment in segments)

    wait_until(has_playable_segment)
    open_page(tab, live_daemon, "?source=jazzfm")
    oldest_row = tab.locator("#segments .segment").last
    oldest_row.get_by_role("button", name="Play").click()
    wait_until(lambda: tab.evaluate("document.querySelector('audio').currentTime") > 0.2)
    oldest_row.get_by_role("button", name="Change").dblclick()
    tab.locator("#picker").get_by_role("button", name="opera").dblclick()
    expect(oldest_row.locator(".chip")).to_have_text(["classical", "opera"])
    expect(oldest_row).to_contain_text("corrected from")
    expect(tab.locator("#airtime")).to_contain_text(re.compile("was corrected.*opera"))
    report = json.loads(run_cli("report", "--state-dir", live_daemon.state_dir, "--format", "json").stdout)
    assert [row["source"] for row in report["rows"] if row["name"] == "opera"] == ["jazzfm"]
    oldest_row.get_by_role("button", name="Undo").click()
    expect(oldest_row).not_to_contain_text("corrected")
    expect(tab.locator("#airtime")).not_to_contain_text("opera")


def test_review_list_is_sorted_by_confidence_and_has_keyboard_shortcuts(live_daemon, tab):
    open_page(tab, live_daemon, "?view=review&source=logger")
    expect(tab.locator(".segment .title")).to_have_text([f"logger · song {number}" for number in (3, 1, 2, 0)])
    expect(locate_segment_row(tab, "song 0").get_by_role("button", name="Play")).to_be_disabled()
    for _ in range(3):
        tab.keyboard.down("y")  # The second and third are auto-repeat events.
    tab.keyboard.up("y")
    expect(locate_segment_row(tab, "song 3")).to_contain_text("confirmed")
    tab.keyboard.type("c2")
    expect(locate_segment_row(tab, "song 1").locator(".chip")).to_have_text(["speech"])
    tab.keyboard.press("c")
    tab.check("#several")
    tab.locator("#picker").get_by_role("button", name="metal").click()
    tab.fill("#own-genre", "Zydeco")
    tab.keyboard.press("Enter")
    expect(locate_segment_row(tab, "song 2").locator(".chip")).to_have_text(["rock", "metal", "zydeco"])
    assert (get_history_row(live_daemon, "song 1")["kind"], get_history_row(live_daemon, "song 1")["model_genres"]) == (
        "speech",
        ["jazz", "blues"],
    )
    assert not get_history_row(live_daemon, "song 0")["corrected"]

    tab.keyboard.type("uuu")
    expect(tab.locator(".verdict")).to_have_count(0)
    assert not any(row["corrected"] for row in get_json(live_daemon, "/api/history?source=logger")["rows"])
    tab.check("#playable")
    expect(tab.locator(".segment")).to_have_count(3)


def test_tracks_are_reviewed_once_and_corrected_for_every_play(tab, tmp_path, exit_stack):
    def read_plays(track_id, *names):
        return [tuple(map(row.get, names)) for row in get_json(daemon, f"/api/history?track_id={track_id}")["rows"]]

    daemon = Daemon(tmp_path, page=True)
    import_rotation(daemon.state_dir)
    exit_stack.callback(daemon.start().stop)
    open_page(tab, wait_until_serving(daemon), "?view=review")
    rows, toast = tab.locator("#segments .segment"), tab.locator("#outcome-text")
    expect(tab.locator(".plays")).to_have_text(["3 plays · 10:00", "1 play · 3:20", "2 plays · 1:00", "2 plays · 0:16"])
    expect(tab.locator(".suggestion span")).to_contain_text(["likely advert", "likely jingle"])
    import_plays(daemon.state_dir, "west", [(1, 200, "jazz", 0.99)] * 5, age_s=7200)
    assert read_plays(1, "genres")[0] != (["rock"],)
    tab.keyboard.press("y")  # The row still shows rock.
    expect(toast).to_have_text("Saved as rock for 8 plays.")
    tab.keyboard.type("jaiu")
    expect(toast).to_have_text("Undone for 2 plays. It is now pop.")
    assert read_plays(3, "category") + read_plays(4, "category") == [("advert",)] * 2 + [(None,)] * 2

    tab.get_by_role("link", name="Tracks").click()
    tab.set_viewport_size(PHONE_VIEWPORT)
    expect(rows.first).to_contain_text("8 plays")
    tab.select_option("#source", "north")
    expect(rows.first).to_contain_text("2 plays · 6:40")
    expect(rows.first.get_by_role("button", name="Play")).to_be_enabled()  # Only an earlier play has an excerpt.
    tab.keyboard.type(f"t{MARKUP_TITLE}\n")
    expect(rows.first.locator(".title")).to_have_text(f"north · {MARKUP_TITLE}")
    assert read_plays(1, "genres", "title") == [(["rock"], MARKUP_TITLE)] * 8
    assert fits_phone_width(tab)

    open_page(tab, daemon, "?source=north")
    plays = locate_segment_row(tab, MARKUP_TITLE)
    plays.first.get_by_role("button", name="Change").click()
    tab.locator("#picker").get_by_role("button", name="blues").click()
    expect(plays.locator(".chip")).to_have_text(["blues", "blues"])
    plays.last.get_by_role("button", name="Change").click()
    tab.get_by_label("Only this play").check()
    tab.locator("#picker").get_by_role("button", name="jazz").click()
    expect(toast).to_have_text("Saved as jazz for this play only.")
    expect(plays.locator(".chip")).to_have_text(["blues", "jazz"])
    plays.first.get_by_role("button", name="Undo").click()
    expect(plays.locator(".chip")).to_have_text(["rock", "jazz"])


def test_an_audit_is_answered_on_a_daemon_without_sources(tab, tmp_path, exit_stack):
    daemon = Daemon(tmp_path, page=True)
    import_sample_history(daemon.state_dir)
    audit = draw_sample_audit(daemon.state_dir)
    spans = [item.span for item in audit.items]
    for span in spans:
        ExcerptStore(daemon.state_dir).add_audio(span.source, span.start_time, bytes(range(256)) * 500)
    exit_stack.callback(daemon.start().stop)
    tab.set_viewport_size(PHONE_VIEWPORT)
    open_page(tab, wait_until_serving(daemon))
    tab.get_by_role("link", name="Audit (4 to answer)").click()
    progress_text = tab.locator("#audit-count")
    expect(progress_text).to_have_text("0 of 4 answered")
    expect(tab.locator(".quota .heading").last).to_contain_text("<b>quota")
    assert fits_phone_width(tab)

    tab.check("#several")
    tab.locator("#audit").get_by_role("button", name="opera").click()
    tab.uncheck("#several")
    tab.fill("#own-genre", "Jazz")
    tab.keyboard.press("Enter")
    expect(tab.locator("#audit-previous")).to_have_text("Last answer: jazz")
    wait_until(lambda: tab.evaluate("document.querySelector('audio').currentTime") > 0.1)
    assert urllib.parse.quote(spans[1].id) in tab.evaluate("document.querySelector('audio').src")
    tab.keyboard.press("ArrowRight")
    expect(progress_text).to_have_text("1 of 4 answered, 1 skipped")
    tab.keyboard.press("r")
    expect(progress_text).to_have_text("2 of 4 answered, 1 skipped")
    tab.reload()
    tab.get_by_role("button", name="Undo").click()
    expect(progress_text).to_have_text("1 of 4 answered, 1 skipped")
    tab.keyboard.down("j")
    expect(progress_text).to_have_text("2 of 4 answered, 1 skipped")
    tab.keyboard.down("j")  # An auto-repeat event.
    tab.keyboard.up("j")
    tab.locator("#audit").get_by_role("button", name="advert").click()
    tab.get_by_role("button", name="Return to the skipped ones").click()
    expect(tab.locator("#audit-caption")).to_contain_text(spans[1].title)
    tab.locator("#audit").get_by_role("button", name="speech").click()

    expect(tab.locator(".quota.met .figures")).to_contain_text("50.0%-50.0%")
    answers = [item.span for item in read_audit(daemon.state_dir, audit.id).items]
    assert [span.category or (span.kind, span.genres) for span in answers] == [
        ("music", '["jazz"]'),
        ("speech", "[]"),
        ("music", '["jazz"]'),
        "advert",
    ]


def test_corrections_from_the_page_fine_tune_a_new_genre(live_daemon, tab, browser):
    genre = f"{browser.browser_type.name} beat"
    query = urllib.parse.urlencode({"source": MUSIC_SOURCE, "playable": "true"})
    wait_until(lambda: len(get_json(live_daemon, f"/page/review?{query}")["segments"]) >= 5)
    open_page(tab, live_daemon, f"?view=review&{query}")
    expect(tab.locator(".segment.selected")).to_be_visible()
    for count in range(1, 6):
        tab.keyboard.press("c")
        tab.fill("#own-genre", genre)
        tab.keyboard.press("Enter")
        expect(tab.locator(".verdict")).to_have_count(count)
    run_cli(
        "train",
        "--corrections",
        "--state-dir",
        live_daemon.state_dir,
        "-o",
        live_daemon.state_dir.with_name("model.sgm"),
    )
    tab.keyboard.type("uuuuu")
    expect(tab.locator(".verdict")).to_have_count(0)
    live_daemon.process.send_signal(signal.SIGHUP)
    open_page(tab, live_daemon, f"?filter={genre}")
    expect(locate_card(tab, MUSIC_SOURCE).locator(".now")).to_contain_text(genre)


def test_offline_banner_reports_a_suspended_daemon_and_a_changed_token(launch_daemon, station, long_mp3, tab, tmp_path):
    settings_path = tmp_path / "settings.toml"
    settings_path.write_text(f'http_token = "{TOKEN}"')
    stream_url = station.add_route("/live", lambda _: iter_paced_chunks(make_response_head() + long_mp3))
    lost_sources = [f"gone{number}=" + station.get_url("/none") for number in range(8)]
    daemon, _ = launch_daemon(f"fm={stream_url}", *lost_sources, "--config", settings_path, page=True)
    import_sample_history(wait_until_serving(daemon).state_dir, "fm")
    tab.set_viewport_size(PHONE_VIEWPORT)
    open_page(tab, daemon, f"?token={TOKEN}")
    card = locate_card(tab, "fm")
    banner = tab.locator("#offline")
    expect(card.locator(".state")).to_have_text("live")
    assert "token" not in tab.url

    tab.evaluate("scrollTo(0, 10000)")
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        expect(banner).to_be_in_viewport()
        expect(banner).to_contain_text("not answering")
        expect(tab.locator(".state")).to_have_text(["unknown"] * 9)
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    expect(banner).to_be_hidden()

    tab.evaluate("scrollTo(0, 0)")
    daemon.stop()
    settings_path.write_text(f'http_token = "{TOKEN[::-1]}"')
    daemon.start()
    expect(banner).to_contain_text("does not accept this browser's token")
    tab.fill("#token", TOKEN[::-1])
    tab.keyboard.press("Enter")
    expect(banner).to_be_hidden()
    expect(card.locator(".state")).to_have_text("live")
    expect(card.locator(".block[title*='song']")).to_have_count(4)


@pytest.fixture(scope="module")
def music_then_silence_mp3():
    return synthesis.encode_mp3_stream(synthesis.make_music(8), synthesis.make_silence(100))


def test_open_segment_dead_air_and_outage_are_shown_in_real_time(
    launch_daemon, station, music_then_silence_mp3, tab, tmp_path
):
    disconnected = threading.Event()

    def stream_until_disconnected(_):
        for chunk in iter_paced_chunks(make_response_head() + music_then_silence_mp3):
            if disconnected.is_set():
                return
            yield chunk

    (tmp_path / "settings.toml").write_text("dead_air_s = 3")
    daemon, _ = launch_daemon(
        "fm=" + station.add_route("/live", stream_until_disconnected), "--config", tmp_path / "settings.toml", page=True
    )
    open_page(tab, wait_until_serving(daemon), "?source=fm")
    expect(tab.locator("#segments .segment").first).to_contain_text("ongoing")
    expect(tab.locator("#airtime")).to_contain_text("music")
    expect(tab.locator("#scores")).to_have_css("height", "240px")
    expect(tab.locator(".state")).to_have_text("dead air")
    expect(tab.locator(".now")).to_contain_text("silence")
    disconnected.set()
    expect(tab.locator(".state")).to_have_text("lost")
    expect(tab.locator("#scores")).to_be_hidden()
    expect(tab.locator(".block").last).to_have_attribute("title", re.compile("outage"))
    expect(tab.locator("#segments")).to_contain_text("outage")
    expect(tab.locator("#airtime")).to_contain_text(re.compile("dead air.*silence.*outage"))
