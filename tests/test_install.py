"""The package works when installed from a wheel or from git."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT, require_dependency


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_package_labels_with_its_bundled_model(music_file, tmp_path, origin):
    pip_command = [sys.executable, "-m", "pip", "-q"]
    if origin == "git":
        require_dependency(shutil.which("git") and (ROOT / ".git").exists(), "a git checkout")
        package = f"git+{ROOT.as_uri()}"
    else:
        subprocess.run([*pip_command, "wheel", "--no-deps", "-w", tmp_path, ROOT], check=True)
        (package,) = tmp_path.glob("*.whl")
    site_directory = tmp_path / "site"
    subprocess.run([*pip_command, "install", "--no-deps", "--target", site_directory, package], check=True)
    subprocess_options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site_directory)}, "text": True}
    import_command = [sys.executable, "-c", "import streamgenre; print(streamgenre)"]
    assert str(site_directory) in subprocess.check_output(import_command, **subprocess_options)
    label_command = [site_directory / "bin/streamgenre", "label", "--format", "jsonl", music_file]
    first_line = subprocess.check_output(label_command, **subprocess_options).splitlines()[0]
    assert json.loads(first_line)["kind"] == "music"
    assert (site_directory / "streamgenre/web/static/live.html").exists()
    assert (site_directory / "streamgenre/reports/report.html").exists()
