import io
import json
import zipfile
from importlib import resources

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamgenre import load_model
from streamgenre.errors import ModelError
from streamgenre.files import write_atomically
from streamgenre.model.serialization import save_model
from tests.support import ROOT, run_cli, run_cli_failure

BUNDLED_PATH = resources.files("streamgenre") / "bundled.sgm"
LABELS = (
    "ambient,blues,classical,opera,country,electronic,dance,house,techno,folk,hip-hop,jazz,latin,pop,reggae,rock,"
    "alternative,hard rock,metal,punk,soul,disco,funk,world"
).split(",")


def test_model_command_describes_the_bundled_model():
    description = json.loads(run_cli("model", "--format", "json").stdout)
    assert set(description["labels"]) == set(description["thresholds"]) == set(LABELS)
    assert description["taxonomy"]["punk"] == "rock" and description["sample_rate"] == 16000
    framing = {"sample_rate": 16000, "frame_samples": 512, "hop_samples": 250}
    assert description["front_ends"] == {
        "encoder": framing | {"input": "magnitude"},
        "tagger": framing | {"input": "mel power"},
    }
    assert len(BUNDLED_PATH.read_bytes()) < 15e6


def test_save_and_load_preserve_predictions(tmp_path):
    save_model(load_model(), tmp_path / "copy.sgm")
    vectors = np.random.default_rng(0).standard_normal((20, load_model().features.width))
    assert load_model(tmp_path / "copy.sgm").predict_genres(vectors) == load_model().predict_genres(vectors)


@settings(max_examples=20)
@given(st.floats(0.01, 0.99), st.booleans())
def test_corruption_at_any_offset_is_detected(tmp_path_factory, relative_offset, is_truncated):
    data, path = bytearray(BUNDLED_PATH.read_bytes()), tmp_path_factory.getbasetemp() / "corrupt.sgm"
    offset = int(relative_offset * len(data))
    data[offset : None if is_truncated else offset + 200] = b"\x55" * 200
    path.write_bytes(data)
    with pytest.raises(ModelError, match="corrupt, or not a streamgenre model"):
        load_model(path)


def write_modified_model(output_path, member_name, transform):
    with zipfile.ZipFile(BUNDLED_PATH) as source, zipfile.ZipFile(output_path, "w") as copy:
        for name in source.namelist():
            copy.writestr(name, transform(source.read(name)) if name == member_name else source.read(name))
    return output_path


def test_any_array_with_a_wrong_shape_is_rejected_on_load(tmp_path):
    def change_last_dimension(content):
        array, buffer = np.load(io.BytesIO(content)), io.BytesIO()
        np.save(buffer, array[..., :-1] if array.shape[-1] > 2 else np.tile(array, 3))
        return buffer.getvalue()

    with zipfile.ZipFile(BUNDLED_PATH) as archive:
        array_names = [name for name in archive.namelist() if name.endswith(".npy")]
    assert len(array_names) > 15
    for name in array_names:
        with pytest.raises(ModelError, match="corrupt, or not a streamgenre model"):
            load_model(write_modified_model(tmp_path / "wrong.sgm", name, change_last_dimension))


def test_unsupported_front_end_is_named_in_the_error(tmp_path):
    path = write_modified_model(
        tmp_path / "m.sgm", "model.json", lambda text: text.replace(b'"hop_samples": 250', b'"hop_samples": 160')
    )
    assert "does not support the front end of the encoder features" in run_cli_failure("model", path)


def test_newer_format_and_missing_file_are_reported(tmp_path):
    with zipfile.ZipFile(tmp_path / "new.sgm", "w") as archive:
        archive.writestr("model.json", json.dumps({"format": "streamgenre-model", "version": 99}))
    assert "newer than this release" in run_cli_failure("model", tmp_path / "new.sgm")
    assert "No such file" in run_cli_failure("label", "--model", tmp_path / "none.sgm", "x.mp3")


def test_failed_write_keeps_the_previous_file(tmp_path):
    (path := tmp_path / "model").write_text("old")
    with pytest.raises(KeyboardInterrupt), write_atomically(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("path", "expected_version"), [(ROOT / "tests/stored/model-1.sgm", 1), (ROOT / "tests/stored/model-2.sgm", 2)]
)
def test_model_prints_the_format_version_of_the_file(path, expected_version):
    assert json.loads(run_cli("model", path, "--format", "json").stdout)["format_version"] == expected_version


def test_lone_surrogates_in_labels_are_replaced_on_load(tmp_path):
    path = write_modified_model(tmp_path / "m.sgm", "model.json", lambda text: text.replace(b'"jazz"', b'"j\\udce4zz"'))
    assert "j?zz" in load_model(path).labels
