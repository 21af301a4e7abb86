import os
import subprocess
from contextlib import ExitStack, closing

import hypothesis
import pytest

from streamgenre.sources.samples import read_samples
from tests.support import SHARED, require_dependency, run_ffmpeg, synthesis
from tests.support.daemon import Daemon, Subscriber
from tests.support.icecast import Icecast
from tests.support.stations import StationServer

pytest_plugins = ["tests.support.browsers", "tests.support.page"]

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _isolate_user_directories(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    os.environ["no_proxy"] = "127.0.0.1,localhost"


@pytest.fixture(scope="session")
def shared_directory():
    require_dependency(SHARED.is_dir(), "the directory ../shared")
    return SHARED


@pytest.fixture(scope="session")
def audio_directory(shared_directory):
    return shared_directory / "audio"


@pytest.fixture(scope="session")
def programme(audio_directory):
    return read_samples(audio_directory / "programme.mp3")


@pytest.fixture(scope="session")
def music_file(tmp_path_factory):
    """An MP3 file of 30 s of synthesised music, of no particular genre."""
    return synthesis.write_audio(tmp_path_factory.mktemp("music") / "music.mp3", synthesis.make_music(30))


@pytest.fixture(scope="session")
def mp3():
    """Ten seconds of music as a station sends it. Played in a loop, it becomes dead air."""
    return synthesis.encode_mp3_stream(synthesis.make_music(10))


@pytest.fixture(scope="session")
def long_mp3():
    """Two minutes of music as a station sends it, with no repeats."""
    return synthesis.encode_mp3_stream(synthesis.make_music(120, seed=1))


@pytest.fixture(scope="session")
def speech_then_music_file(tmp_path_factory):
    """An MP3 file of eight seconds of speech, then ten of music."""
    return synthesis.write_audio(
        tmp_path_factory.mktemp("show") / "show.mp3", synthesis.make_speech(8), synthesis.make_music(10)
    )


@pytest.fixture(scope="session")
def show_file(tmp_path_factory):
    """An MP3 file of 80 s: 15 of speech, 25 of a band, 5 of silence, 25 of piano and 10 of speech."""
    clips = (
        synthesis.make_speech(15),
        synthesis.make_music(25),
        synthesis.make_silence(5),
        synthesis.make_piano(25),
        synthesis.make_speech(10, seed=1),
    )
    return synthesis.write_audio(tmp_path_factory.mktemp("show") / "show.mp3", *clips)


@pytest.fixture
def encode_music(music_file):
    """Return a function that encodes `seconds` of music with the FFmpeg muxer `muxer`."""
    return lambda muxer, *options, seconds=4: run_ffmpeg(
        "-ss", 5, "-i", music_file, "-t", seconds, *options, "-f", muxer, "-"
    )


@pytest.fixture
def station():
    with closing(StationServer()) as server:
        yield server


@pytest.fixture
def icecast():
    with closing(Icecast()) as server:
        yield server


@pytest.fixture
def exit_stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def spawn_process(exit_stack):
    def start_process(command, **keywords):
        process = exit_stack.enter_context(subprocess.Popen(list(map(str, command)), **keywords))
        exit_stack.callback(process.kill)
        return process

    return start_process


@pytest.fixture
def launch_daemon(tmp_path_factory, exit_stack):
    """Return a function that starts the daemon, and returns it with a subscriber that connected first."""

    def start_daemon(*arguments, **keywords):
        daemon = Daemon(tmp_path_factory.mktemp("daemon"), *arguments, **keywords)
        subscriber = exit_stack.enter_context(closing(Subscriber(daemon.endpoint)))

        def stop_daemon():
            daemon.stop()
            assert "Traceback" not in daemon.log_path.read_text()

        exit_stack.callback(stop_daemon)
        return daemon.start(), subscriber

    return start_daemon
