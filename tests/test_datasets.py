"""The data set readers, and the assignment of their clips to folds."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamgenre.errors import DataError
from streamgenre.training import folds
from streamgenre.training.datasets import acousticbrainz
from streamgenre.training.datasets.base import Clip
from streamgenre.training.datasets.loading import DatasetFilter, read_dataset
from streamgenre.training.datasets.public import MAGNATAGATUNE_GENRES
from streamgenre.training.feature_table import build_target_matrix
from tests.support import run_ffmpeg


def write_file(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def load_dataset(path, **filter_options):
    return read_dataset(path, DatasetFilter(**filter_options))


@pytest.mark.parametrize(
    "text",
    [
        "path,genres,artist,start,end\nd/a.mp3,rock|hip hop,The Band,1.5,90\n",
        "\ufeffMy clips, 2027\r\n\r\nFile Name;GENRE;Artist;Start;End;\r\n;;;;\r\n"
        "d\\a.mp3;Rock, Hip  Hop; the band ;1,5;1:30;\r\n",
        'end\tstart\tlabels\tpath\tartist\n0:01:30\t1.50\t"rock; HIP HOP"\t./d/a.mp3\tTHE BAND\n\n',
        'sep=,\npath, genres, artist, start, end\nd/a.mp3, "rock,hip hop", The Band, 1.5 s, 90',
    ],
)
def test_table_dialects_give_the_same_clip(tmp_path, text):
    expected = Clip(tmp_path / "d/a.mp3", frozenset(["rock", "hip hop"]), artist="the band", start_s=1.5, end_s=90)
    assert load_dataset(write_file(tmp_path / "t.csv", text)).clips == [expected]


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("path,genres\na.mp3,rock,pop\n", "line 2: more cells"),
        ("path,genres,start\na.mp3,rock,soon\n", "line 2: start 'soon'"),
        ("path;genres;start\na.mp3;rock;1,234\n", "thousands or a decimal"),
        ("path,genres,start,end\na.mp3,rock,9,3\n", "not after the start"),
        ("path,genres,kind\na.mp3,rock,song\n", "kind 'song'"),
        ("path,genre,tags\na.mp3,rock,live\n", "two columns"),
        ('path,genres\na.mp3,"rock\nb.mp3,pop\n', "quote"),
        ("a.mp3,rock\n", "no header row"),
        ("path,genres\n", "no clips"),
        ("path,genres\né.mp3,rock\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_malformed_table_raises_a_specific_error(tmp_path, text, expected_error):
    with pytest.raises(DataError, match=expected_error):
        load_dataset(write_file(tmp_path / "t.csv", text))


def test_targets_include_parents_and_unknown_labels(tmp_path):
    table_path = write_file(
        tmp_path / "t.csv", "path,genres,split\na,punk,x\nb,jazz|rock?,x\nc,,x\nd,jazz|?,x\ne,jazz,y\n"
    )
    targets = build_target_matrix(
        load_dataset(table_path, where={"Split": "X"}).clips, ["jazz", "punk", "rock"], {"punk": "rock"}
    )
    assert targets.tolist() == [[0, 1, 1], [1, -1, -1], [-1, -1, -1], [1, -1, -1]]


def test_spellings_are_one_label(tmp_path):
    table_path = write_file(tmp_path / "t.csv", "path,genres\na,Hip Hop\nb,hiphop\nc,hip hop\nd,jazz|hip-hop?\n")
    dataset = load_dataset(table_path, labels=("HIP-HOP",))
    assert dataset.labels == ("hip hop",)
    assert build_target_matrix(dataset.clips, dataset.labels, {}).tolist() == [[1], [1], [1], [-1]]
    with pytest.raises(DataError, match="no clip has the label 'jaz'; did you mean 'jazz'"):
        load_dataset(table_path, labels=("jaz",))


def test_subdirectories_are_genres_unless_they_match_the_artist_tags(tmp_path, music_file):
    def write_tagged_audio(path, artist, genre):
        path.parent.mkdir(parents=True, exist_ok=True)
        run_ffmpeg(
            "-i", music_file, "-vn", "-t", 1, "-metadata", f"artist={artist}", "-metadata", f"genre={genre}", path
        )

    write_tagged_audio(tmp_path / "by genre/Jazz/x/1.flac", "Ann", "Other")
    write_tagged_audio(tmp_path / "by genre/speech/2.mp3", "Bob", "Other")
    write_tagged_audio(tmp_path / "by artist/Ann/1.mp3", "Ann", "Pop/Rock")
    write_tagged_audio(tmp_path / "by artist/Bob/2.m4a", "Bob", "Jazz")
    clip_fields = [(set(clip.labels), clip.kind, clip.artist) for clip in load_dataset(tmp_path / "by genre").clips]
    assert clip_fields == [({"jazz"}, "music", "ann"), (set(), "speech", "bob")]
    assert [set(clip.labels) for clip in load_dataset(tmp_path / "by artist").clips] == [{"pop", "rock"}, {"jazz"}]


def write_magnatagatune(directory, clips):
    """Write MagnaTagATune's two tables. Each item of `clips` is (path, tags, artist, album)."""
    tags = ["no voice", *MAGNATAGATUNE_GENRES]
    annotations = [
        [clip_id, *(int(tag in clip_tags) for tag in tags), path]
        for clip_id, (path, clip_tags, _, _) in enumerate(clips)
    ]
    info_rows = [
        [clip_id, clip_id, "t", artist, album, "u", 0, 29, "u", path]
        for clip_id, (path, _, artist, album) in enumerate(clips)
    ]
    info_header = "clip_id track_number title artist album url segmentStart segmentEnd original_url mp3_path".split()
    for name, rows in (
        ("annotations", [["clip_id", *tags, "mp3_path"], *annotations]),
        ("clip_info", [info_header, *info_rows]),
    ):
        with (directory / f"{name}_final.csv").open("w") as file:
            csv.writer(file, delimiter="\t", quoting=csv.QUOTE_ALL).writerows(rows)


def test_magnatagatune_rows_are_selected_by_tag(tmp_path):
    audio_path = write_file(tmp_path / "mp3/f/a.mp3")
    write_magnatagatune(
        tmp_path, [("f/a.mp3", {"hard rock", "no voice"}, "Ann", "One"), ("f/b.mp3", {"no voice"}, "B", "")]
    )
    assert load_dataset(tmp_path).clips == [
        Clip(audio_path, frozenset(["hard rock"]), artist="ann", album="ann/one", track="Ann/One/0")
    ]
    assert load_dataset(tmp_path).warnings == ("skipped 1 rows that have none of the genre tags",)
    assert len(load_dataset(tmp_path, labels=("No Voice",)).clips) == 2 and len(MAGNATAGATUNE_GENRES) == 22


def test_fma_tracks_without_audio_are_skipped(tmp_path):
    write_file(
        tmp_path / "fma_metadata/genres.csv",
        "genre_id,#tracks,parent,title,top_level\n12,9,0,Rock,12\n25,3,12,Punk,12\n",
    )
    header = ",album,album,artist,artist,track\n,comments,id,bio,id,genres_all\ntrack_id,,,,,\n"
    write_file(tmp_path / "fma_metadata/tracks.csv", header + '2,0,1,"<p>Two\nlines</p>",7,"[25, 12]"\n3,0,1,,7,[12]\n')
    audio_path = write_file(tmp_path / "fma_small/000/000002.mp3")
    for path in (tmp_path, tmp_path / "fma_metadata/tracks.csv"):
        dataset = load_dataset(path)
        assert dataset.clips == [Clip(audio_path, frozenset(["punk", "rock"]), artist="7", album="1")]
        assert dataset.taxonomy == {"punk": "rock"}
        assert dataset.warnings == ("skipped 1 rows whose audio is absent",)
    write_file(tmp_path / "fma_small/000/000009.mp3")
    assert "skipped fma_small/000/000009.mp3 (not named by a selected row)" in load_dataset(tmp_path).warnings[1]


def test_mtg_jamendo_uses_only_genre_tags(tmp_path):
    row = "track_0000214\tartist_14\talbum_31\t14/214.mp3\t124.6\tgenre---punkrock\tinstrument---bass\tgenre---ska\n"
    table_path = write_file(
        tmp_path / "data/autotagging.tsv", "TRACK_ID\tARTIST_ID\tALBUM_ID\tPATH\tDURATION\tTAGS\n" + row
    )
    audio_path = write_file(tmp_path / "audio/14/214.low.mp3")
    expected = Clip(audio_path, frozenset(["punkrock", "ska"]), artist="artist_14", album="album_31")
    assert load_dataset(table_path, data_directory=tmp_path / "audio").clips == [expected]


def test_sparse_arff_with_unknown_and_nested_labels(tmp_path):
    write_file(tmp_path / "d.xml", '<labels xmlns="x"><label name="b"><label name="a"/></label></labels>')
    header = (
        "% note\n@RELATION r\n@attribute a {0,1}\n@attribute 'x y' numeric\n"
        "@attribute k {p,q,r}\n@attribute b {0,1}\n@data\n"
    )
    dataset = load_dataset(write_file(tmp_path / "d.arff", header + "{0 1,1 2.5,3 1}\n{2 q,3 ?}\n"))
    assert dataset.values.tolist() == [[2.5, 1, 0, 0], [0, 0, 1, 0]] and dataset.taxonomy == {"a": "b"}
    assert build_target_matrix(dataset.clips, dataset.labels, {}).tolist() == [[1, 1], [0, -1]]
    with pytest.raises(DataError, match="line 8"):
        load_dataset(write_file(tmp_path / "d.arff", header + "1,50%,p\n"))


def test_acousticbrainz_features_and_ground_truth(shared_directory):
    directory = shared_directory / "acousticbrainz"
    assert sorted(acousticbrainz.ACOUSTICBRAINZ_FEATURES) == sorted(
        (directory / "dbis/features.txt").read_text().split()
    )
    for path in directory.rglob("*.json"):
        values, document = acousticbrainz.read_features(path), json.loads(path.read_text())
        index = acousticbrainz.ACOUSTICBRAINZ_FEATURES.index("lowlevel_spectral_contrast_coeffs_mean_3")
        assert values.shape == (395,) and values[index] == document["lowlevel"]["spectral_contrast_coeffs"]["mean"][3]
    clips = load_dataset(directory / "groundtruth-sample/tagtraum.tsv", data_directory=directory).clips
    assert [clip.labels for clip in clips if clip.path.exists()] == [{"trance"}] and all(clip.album for clip in clips)


def test_acousticbrainz_files_are_found_through_links(tmp_path):
    table_path = write_file(tmp_path / "data/truth.tsv", "recordingmbid\tgenre1\nab12\trock\n")
    write_file(tmp_path / "disk/ab/ab12.json")
    (tmp_path / "data/features").symlink_to(tmp_path / "disk")
    (tmp_path / "data/unmounted").symlink_to(tmp_path / "missing")
    dataset = load_dataset(table_path)
    assert [clip.path for clip in dataset.clips] == [tmp_path / "data/features/ab/ab12.json"]
    assert ["unmounted" in warning for warning in dataset.warnings] == [True]


@given(
    st.lists(st.tuples(st.sampled_from("abcdef "), st.integers(0, 25)), min_size=8, max_size=40),
    st.sampled_from(list(folds.GROUP_NAMES)),
)
def test_no_track_or_artist_is_in_two_folds(pairs, split):
    clips = [Clip(Path(str(track)), frozenset(), artist=artist.strip()) for artist, track in pairs]
    try:
        folds.describe_grouping(clips, split).require_groups(3)
    except DataError as error:
        assert "3 folds need 3" in str(error)
        return
    fold_ids = folds.assign_folds(folds.assign_groups(clips, split), 3, split, 0)
    assert set(fold_ids) == {0, 1, 2}
    for first, second in zip(*np.nonzero(fold_ids[:, None] != fold_ids), strict=True):
        assert clips[first].path != clips[second].path
        assert split != "artist" or not clips[first].artist or clips[first].artist != clips[second].artist
