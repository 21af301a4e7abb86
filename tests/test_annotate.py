"""Tests of `streamgenre annotate`: excerpt selection, vote counting and the listening test's page."""

import csv
import os
import re
import shutil
import subprocess
from collections import Counter
from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mutagen.apev2 import APEv2
from mutagen.id3 import ID3, TIT2
from playwright.sync_api import expect

from streamgenre.annotate.digests import hash_audio_packets
from streamgenre.annotate.excerpts import Excerpt, select_contrasting_intervals, shuffle_for_listener
from streamgenre.annotate.results import compute_track_results, select_winning_genres
from streamgenre.annotate.votes import VoteStore
from tests.support import COMMAND, find_free_port, run_cli, run_cli_failure, synthesis
from tests.test_stored import restore_dump

expect.set_options(timeout=30000)
VOTES_FILE_NAME = "streamgenre-votes.sqlite"


def test_results_reproduce_track_19_of_the_thesis():
    """Table 3.4's percentages are exact for 98, 100, 100 and 101 votes."""
    genres = ["classical", "world", "electronic", "rock", "metal", "jazz", "punk", "pop"]
    table = [
        [75, 4, 1, 1, 0, 2, 1, 14],
        [11, 2, 0, 8, 0, 14, 0, 65],
        [12, 11, 0, 2, 0, 5, 1, 69],
        [20, 6, 50, 1, 0, 11, 1, 12],
    ]
    counts = {
        Excerpt(index, "19", 0, 30): Counter(dict(zip(genres, row, strict=True))) for index, row in enumerate(table, 51)
    }
    assert [round(100 * max(votes.values()) / votes.total(), 2) for votes in counts.values()] == [76.53, 65, 69, 49.5]
    result = compute_track_results(counts)["19"]
    assert result.genres == ["classical", "pop", "electronic"] and result.unanimity == pytest.approx(160 / 399)
    assert select_winning_genres(Counter(a=2, b=2, c=1)) == ["a", "b"]


def test_excerpts_contrast_and_avoid_silence():
    embeddings = np.repeat([[1, 0, 0], [0, 1, 0], [9, 9, 9], [0, 0, 1]], 50, axis=0)
    intervals = select_contrasting_intervals(embeddings, weights=np.repeat([1, 1, 0, 1], 50))
    assert [(start // 50, (end - 1) // 50) for start, end in intervals] == [(0, 0), (1, 1), (3, 3)]


@given(st.integers(60, 2000))
def test_two_to_four_non_overlapping_excerpts_are_selected(duration_s):
    embeddings = np.random.default_rng(duration_s).standard_normal((duration_s, 3))
    intervals = select_contrasting_intervals(embeddings, np.ones(duration_s))
    assert 2 <= len(intervals) <= 4
    assert intervals[-1][1] <= duration_s
    assert all(left[1] <= right[0] for left, right in pairwise(intervals))


@given(st.lists(st.integers(2, 4), min_size=3, max_size=23), st.text(max_size=3))
def test_shuffle_separates_the_excerpts_of_a_track(counts, listener):
    excerpts = [
        Excerpt(10 * track + index, str(track), 0, 30) for track, count in enumerate(counts) for index in range(count)
    ]
    order = shuffle_for_listener(excerpts, listener)
    assert Counter(order) == Counter(excerpts) and order == shuffle_for_listener(excerpts, listener)
    for (left_index, left), (right_index, right) in combinations(enumerate(order), 2):
        assert left.track != right.track or right_index - left_index >= max(len(order) / counts[int(left.track)] - 2, 2)


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tracks")
    for seed, name in enumerate(["=a.mp3", "b.mp3", "c.mp3"]):
        synthesis.write_audio(directory / name, (synthesis.make_piano if seed % 2 else synthesis.make_music)(12, seed))
    return directory


@pytest.fixture
def directory(template_directory, tmp_path):
    return shutil.copytree(template_directory, tmp_path / "tracks")


@pytest.fixture
def start_server(directory, spawn_process):
    """Return a function that starts `annotate`, always on the same port, and returns its process and URL."""
    host_port = f"127.0.0.1:{find_free_port()}"

    def start_annotate(*options):
        command = [*COMMAND, "annotate", directory, "--http", host_port, *options]
        process = spawn_process(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        return process, re.match(r"\d+ excerpts are ready at (\S+)", process.stdout.readline())[1]

    return start_annotate


def read_dataset(directory):
    rows = csv.DictReader((directory / "streamgenre-votes.csv").read_text().splitlines())
    return {row["path"].removeprefix("./"): row["genres"] for row in rows}


def test_audio_hash_ignores_tags(directory):
    original_digest = hash_audio_packets(directory / "b.mp3")
    id3, ape = ID3(), APEv2()
    id3.add(TIT2(text="a new title" * 500))
    id3.save(directory / "b.mp3", v1=2)
    ape["replaygain_track_gain"] = "-3.2 dB"
    ape.save(directory / "b.mp3")
    assert hash_audio_packets(directory / "b.mp3") == original_digest != hash_audio_packets(directory / "c.mp3")


def test_votes_follow_renamed_tracks_and_offered_genres(directory, start_server, tmp_path):
    start_server("--genres", "hip hop,folk,soul")[0].kill()
    votes = VoteStore(directory / VOTES_FILE_NAME)
    for excerpt, genre in zip(votes.get_excerpts(), ["hip hop", "folk", "soul"], strict=True):
        votes.cast_vote("ann", excerpt.id, genre)

    (directory / "=a.mp3").rename(directory / "moved.mp3")
    (directory / "b.mp3").rename(tmp_path / "b.mp3")
    synthesis.write_audio(directory / "b.mp3", synthesis.make_music(5, seed=9))
    process, _ = start_server("--genres", "hip-hop,folk,funk")
    process.terminate()
    stderr = process.stderr.read()
    assert "=a.mp3 has been renamed to moved.mp3" in stderr
    assert stderr.count("b.mp3 has been replaced by other audio, so 1 vote is kept but not counted") == 1
    assert "'soul' is no longer among the genres" in stderr and "without funk" in stderr
    assert read_dataset(directory) == {"moved.mp3": "hip-hop"}

    (tmp_path / "b.mp3").rename(directory / "back.mp3")
    run_cli("annotate", directory, "--report", "--genres", "hip-hop,folk,soul")
    assert read_dataset(directory) == {"moved.mp3": "hip-hop", "back.mp3": "folk", "c.mp3": "soul"}
    train_result = run_cli(
        "train", directory / "streamgenre-votes.csv", "-o", directory / "m.sgm", "--learner", "br-svm", "--jobs", 1
    )
    assert "on 3 clips" in train_result.stdout


def test_votes_option_sets_the_path_and_skipped_entries_are_reported_once(tmp_path):
    restore_dump("votes-1.sql", tmp_path / "panel.sqlite")
    directory = tmp_path / "tracks"
    directory.mkdir()
    (directory / "a.mp3").write_bytes(b"\xff\xfb\x10\xc0".ljust(104, b"\0") * 3000)
    (directory / "b.mp33").touch()
    (directory / "unmounted").symlink_to(tmp_path / "missing")
    stderr = run_cli("annotate", directory, "--report", "--votes", tmp_path / "panel.sqlite").stderr
    assert "tracks/a.mp3,40,70,soul" in (tmp_path / "panel.csv").read_text()
    assert not (directory / VOTES_FILE_NAME).exists()
    assert stderr.count("b.mp33") == stderr.count("unmounted") == 1


@pytest.mark.parametrize("dump_name", ["votes-1.sql", "votes-2.sql"])
def test_stored_votes_migrate_and_follow_a_renamed_track(dump_name, tmp_path):
    restore_dump(dump_name, tmp_path / VOTES_FILE_NAME)
    track = tmp_path / "a.mp3"
    track.write_bytes(b"\xff\xfb\x10\xc0".ljust(104, b"\0") * 3000)  # Silent frames, whichever encoder is installed.
    run_cli("annotate", tmp_path, "--report")
    assert read_dataset(tmp_path) == {"a.mp3": "soul"}
    track.rename(tmp_path / "z.mp3")
    assert "skipped" not in run_cli("annotate", tmp_path, "--report").stderr
    assert read_dataset(tmp_path) == {"z.mp3": "soul"}
    votes = VoteStore(tmp_path / VOTES_FILE_NAME)
    assert [(excerpt.start, excerpt.end) for excerpt in votes.get_excerpts()] == [(0, 30), (40, 70)]
    assert votes.get_genres() == ["jazz", "soul"] and votes.get_listener_votes("ann") == {2: "soul"}


@pytest.mark.parametrize(
    ("output", "expected_error"),
    [
        ("none/x.csv", "cannot be written"),
        (".", "is a directory"),
        (VOTES_FILE_NAME, "overwrite the votes file"),
        ("b.mp3", "suffix of an audio file"),
    ],
)
def test_invalid_output_path_is_rejected_at_startup(directory, output, expected_error):
    assert expected_error in run_cli_failure("annotate", directory, "-o", directory / output, timeout=60)


class ListeningTestPage:
    """A page object for the listening test."""

    def __init__(self, tab, url, name):
        self.tab = tab
        tab.goto(url)
        tab.fill("#name", name)
        tab.keyboard.press("Enter")

    def expect_excerpt(self, number):
        expect(self.tab.locator("#place")).to_have_text(f"Excerpt {number} of 3")
        expect(self.tab.locator("#excerpt")).to_be_visible()

    def play_excerpt(self, number):
        """Play excerpt `number` until voting is enabled."""
        self.expect_excerpt(number)
        expect(self.tab.locator("#player")).to_have_js_property("readyState", 4)
        self.tab.evaluate("document.getElementById('player').playbackRate = 3")
        if self.tab.evaluate("document.getElementById('player').paused"):
            self.tab.keyboard.press("Space")
        expect(self.locate_choice("folk")).to_be_enabled()

    def locate_choice(self, genre):
        return self.tab.locator("#choices button", has_text=genre)


def test_vote_requires_playback(directory, start_server, tab):
    _, url = start_server("--genres", "folk,rock,<b>", "--rest", 0)
    votes = VoteStore(directory / VOTES_FILE_NAME)
    first, second, third = shuffle_for_listener(votes.get_excerpts(), "ann")
    os.truncate(directory / third.track, 0)
    page = ListeningTestPage(tab, url, "Ann")

    page.play_excerpt(1)
    page.locate_choice("rock").dblclick(delay=100)
    page.expect_excerpt(2)
    assert votes.get_listener_votes("ann") == {first.id: "rock"}

    tab.keyboard.press("ArrowLeft")
    page.play_excerpt(1)
    page.locate_choice("<b>").focus()
    tab.keyboard.down("Enter")
    page.play_excerpt(2)
    for _ in range(3):
        tab.keyboard.down("Enter")
    tab.keyboard.up("Enter")
    tab.locator("#player").click(position={"x": 22, "y": 24})
    expect(tab.locator("#player")).to_have_js_property("paused", True)
    assert votes.get_listener_votes("ann") == {first.id: "<b>"}
    tab.keyboard.press("1")

    page.expect_excerpt(3)
    expect(tab.locator("#problem")).to_contain_text("cannot be played")
    tab.keyboard.press("1")
    page.locate_choice("folk").click(force=True)
    tab.click("#next")
    expect(tab.locator("#done")).to_contain_text("1 could not be played")
    assert votes.get_listener_votes("ann") == {first.id: "<b>", second.id: "folk"}


def test_progress_survives_a_rest_a_reload_and_a_failed_save(directory, start_server, tab):
    process, url = start_server("--genres", "folk,rock", "--rest-every", 2)
    page = ListeningTestPage(tab, url, "Ann <i>")
    for number in (1, 2):
        page.play_excerpt(number)
        tab.keyboard.press("1")
    expect(tab.locator("#rest")).to_be_visible()
    tab.click("#back")
    page.expect_excerpt(2)
    tab.reload()
    page.expect_excerpt(2)
    expect(tab.locator("#who")).to_have_text("Ann <i>")
    expect(tab.locator('[aria-pressed="true"]')).to_contain_text("folk")

    tab.keyboard.press("ArrowRight")
    page.play_excerpt(3)
    process.kill()
    process.wait()
    tab.keyboard.press("1")
    expect(tab.locator("#problem")).to_contain_text("That vote was not saved: the test is not answering")
    process, _ = start_server()
    tab.keyboard.press("1")

    tab.click("#review")
    page.play_excerpt(1)
    tab.keyboard.press("2")
    page.expect_excerpt(2)
    tab.click("#leave")
    expect(tab.locator("#name")).to_have_value("")
    tab.fill("#name", " ann <I>")
    tab.keyboard.press("Enter")
    expect(tab.locator("#done")).to_be_visible()
    process.terminate()
    assert "unanimity" in process.stdout.read() and process.wait() == 0
    assert Counter(read_dataset(directory).values()) == {"rock": 1, "folk": 2}
