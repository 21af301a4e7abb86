"""The directory walker that `import`, `label` and `train` share."""

import os
from pathlib import Path

import pytest

from streamgenre.sources.location import expand_location, scan_directory


def create_files(root: Path, *names: str) -> None:
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def list_audio_paths(root: Path, keep_duplicates: bool = False) -> list[str]:
    return [os.path.relpath(path, root) for path in scan_directory(root, keep_duplicates).audio_paths]


def test_linked_directories_are_listed_in_name_order(tmp_path):
    create_files(tmp_path, "root/z.mp3", "root/a/2.MP3", "root/a/1.wav", "root/c/1.mp3", "volume/deep/1.mp3")
    (tmp_path / "root/b").symlink_to(tmp_path / "volume")
    assert list_audio_paths(tmp_path / "root") == ["z.mp3", "a/1.wav", "a/2.MP3", "b/deep/1.mp3", "c/1.mp3"]
    scan = scan_directory(tmp_path / "root")
    assert scan.errors == scan.warnings == []


def test_file_with_several_paths_is_listed_under_its_real_path(tmp_path):
    create_files(tmp_path, "monday/07.mp3")
    (tmp_path / "current").symlink_to("monday")
    (tmp_path / "latest.mp3").symlink_to("monday/07.mp3")
    assert list_audio_paths(tmp_path) == ["monday/07.mp3"]
    assert scan_directory(tmp_path).warnings == [
        f"{tmp_path}: skipped current, latest.mp3 (already listed under another path)"
    ]
    assert list_audio_paths(tmp_path, keep_duplicates=True) == ["latest.mp3", "current/07.mp3", "monday/07.mp3"]


@pytest.mark.parametrize("keep_duplicates", [False, True])
def test_links_to_parent_directories_are_not_followed(tmp_path, keep_duplicates):
    create_files(tmp_path, "fm/day/1.mp3", "other_station/1.mp3")
    (tmp_path / "fm/day/loop").symlink_to(tmp_path / "fm")
    (tmp_path / "fm/up").symlink_to("..")
    assert list_audio_paths(tmp_path / "fm", keep_duplicates) == ["day/1.mp3"]
    assert not scan_directory(tmp_path / "fm", keep_duplicates).errors


def test_skipped_entries_get_one_warning_for_each_category(tmp_path):
    create_files(tmp_path, "1.mp3", ".2.mp3", ".cache/3.mp3", *(f"{index}.txt" for index in range(50)))
    os.mkfifo(tmp_path / "pipe.mp3")
    scan = scan_directory(tmp_path)
    assert (scan.audio_paths, scan.errors) == ([f"{tmp_path}/1.mp3"], [])
    assert [warning.removeprefix(f"{tmp_path}: skipped ") for warning in scan.warnings] == [
        ".2.mp3, .cache (hidden)",
        "pipe.mp3 (not a regular file)",
        "0.txt, 1.txt, 10.txt and 47 more (not an audio suffix)",
    ]


def test_broken_links_and_unreadable_directories_are_errors(tmp_path, monkeypatch):
    def deny_access(path):  # File modes do not restrict root.
        if path.endswith(("private", "lost+found")):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    create_files(tmp_path, "1.mp3", "private/2.mp3", "lost+found/3")
    (tmp_path / "cycle").symlink_to("cycle")
    (tmp_path / "tuesday").symlink_to("unmounted")
    scandir = os.scandir
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", deny_access)
        scan = scan_directory(tmp_path)
    assert scan.audio_paths == [f"{tmp_path}/1.mp3"]
    assert [error.removeprefix(f"{tmp_path}/") for error in scan.errors] == [
        "cycle: cannot follow the link to cycle: Too many levels of symbolic links",
        "private: cannot be read: Permission denied",
        "tuesday: cannot follow the link to unmounted: No such file or directory",
    ]


def test_expanding_a_source_logs_its_broken_links(tmp_path, caplog):
    create_files(tmp_path, "1.mp3")
    (tmp_path / "tuesday").symlink_to("unmounted")
    assert expand_location(str(tmp_path)) == [f"{tmp_path}/1.mp3"]
    assert "tuesday: cannot follow the link" in caplog.text
