"""Loading and validation of the settings."""

import pytest

from streamgenre.daemon.service import LoadedConfig
from streamgenre.errors import ConfigError
from streamgenre.settings import load_config, read_settings
from tests.support.history import write_history

SOURCE_TOML = '\n[[sources]]\nlocation = "a.mp3"\n'
QUOTA_TOML = '\n[[quotas]]\nname = "q"\ngenre = "jazz"\nat_least = 0.3\n'


@pytest.fixture
def load_toml(tmp_path):
    def write_and_load(text, *arguments, **overrides):
        (tmp_path / "c.toml").write_text(text)
        return load_config(tmp_path / "c.toml", arguments, overrides, {})

    return write_and_load


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("bnid = 1" + SOURCE_TOML, "unknown key `bnid`"),
        (SOURCE_TOML + 'nmae = "x"', "unknown key `nmae`"),
        (SOURCE_TOML + "[analysis]\nwindow = 3", "unknown key `window`"),
        (SOURCE_TOML + "[analysis]\nwindow_s = 11", "window_s must be from 1 to 10"),
        ('dead_air_s = "long"' + SOURCE_TOML, "dead_air_s"),
        ("bind = " + SOURCE_TOML, "line 1"),
        ("workers =\xa02" + SOURCE_TOML, "retype the no-break space"),
        ("model = \u201cbundled\u201d" + SOURCE_TOML, "retype the left double quotation mark"),
        ("```toml" + SOURCE_TOML + "```", "backticks"),
        (SOURCE_TOML + '[[alerts]]\nafter_s = "60s"', "no quotes and no unit"),
        ((SOURCE_TOML + 'name = "x"') * 2, "two sources"),
        (SOURCE_TOML + 'name = "a/b"', "no /"),
        (SOURCE_TOML + 'title_encoding = "klingon"', "title_encoding"),
        ('bind = "5556"' + SOURCE_TOML, "not an endpoint"),
        ('bind = "tcp://*:5556"' + SOURCE_TOML, "not loopback"),
        ('replay_bind = "tcp://0.0.0.0:5557"' + SOURCE_TOML, "not loopback"),
        ('http = "0.0.0.0:80"' + SOURCE_TOML, "not loopback"),
        ('http_token = "short"' + SOURCE_TOML, "at least 16"),
        ("retention_day = 1" + SOURCE_TOML, "did you mean 'retention_days'"),
        (SOURCE_TOML + "workers = 2", "move it above the first"),
        (SOURCE_TOML + 'headers = { Range = "0-" }', "a: the header Range"),
        (SOURCE_TOML + "[[alerts]]\nafter = 5", "did you mean 'after_s'"),
        (SOURCE_TOML + "[[alerts]]\nafter_s = nan", "after_s"),
        (SOURCE_TOML + '[[alerts]]\non = ["silence"]', "'silence' is not one of dead_air, lost, quota"),
        (SOURCE_TOML + '[[alerts]]\nnotify = "json://h"', "expected an array"),
        (SOURCE_TOML + "[alerts]", "double brackets"),
        (SOURCE_TOML + 'name = "radio"\n[[alerts]]\nsources = ["raido"]', "did you mean 'radio'"),
        (SOURCE_TOML + QUOTA_TOML * 2, "two quotas"),
        (SOURCE_TOML + QUOTA_TOML.replace("0.3", "30"), "such as 0.3"),
        (SOURCE_TOML + "[mqtt]", "missing key `url`"),
        (SOURCE_TOML + '[mqtt]\nurl = "mqtt://h"\nprefix = "a/#"', "prefix"),
    ],
)
def test_invalid_settings_raise_a_specific_error(load_toml, text, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        load_toml(text)


def test_sources_are_named_paths_are_resolved_and_overrides_apply(load_toml, tmp_path):
    arguments = ["a=http://h/x?b=c", "http://me:pw@h:80/live.mp3?k=v", "device:USB Audio", "dir/a.flac", "-"]
    config = load_toml(
        '\ufeffbind = "tcp://*:1"\npublic_events = true\nhttp = "[::1]:2"' + SOURCE_TOML, *arguments, workers=3
    )
    assert [source.name for source in config.sources] == ["a-2", "a", "h:80-live.mp3", "USB Audio", "a-3", "stdin"]
    assert config.sources[0].location == str(tmp_path / "a.mp3") and config.workers == 3


@pytest.mark.parametrize(
    "url",
    [
        "radio.example:8000/m?token=s3cret",
        "radio.example?token=s3cret",
        "radio.example/m.mp3?a=b.s3cret.c",
        "me:s3cret@radio.example/",
        "s3cret@radio.example/live",
        "http://me:s3cret@radio.example/live;jsessionid=s3cret?x=s3cret#s3cret",
    ],
)
def test_default_name_contains_no_credentials(load_toml, url):
    (source,) = load_toml("", url).sources
    assert source.location == url and "s3cret" not in source.name


def test_quotas_can_be_read_from_a_file_with_no_sources(tmp_path):
    (tmp_path / "c.toml").write_text('state_dir = "state"\nmodel = "bundled"' + QUOTA_TOML)
    config = read_settings(tmp_path / "c.toml")
    assert (config.quotas[0].at_least, config.state_dir, config.model) == (0.3, str(tmp_path / "state"), "bundled")


def test_a_daemon_without_sources_needs_a_page_with_quotas_or_a_history(load_toml, tmp_path):
    state_toml = 'state_dir = "state"'
    for config in (load_toml(state_toml), load_toml(state_toml + QUOTA_TOML, http="off")):
        with pytest.raises(ConfigError, match="no sources"):
            LoadedConfig.from_config(config)
    assert LoadedConfig.from_config(load_toml(state_toml + QUOTA_TOML)).build_jobs() == ()
    write_history(tmp_path / "state", [])
    assert LoadedConfig.from_config(load_toml(state_toml)).build_jobs() == ()


def test_source_overrides_silence_db_and_dead_air_s(load_toml):
    config = load_toml("dead_air_s = 30" + SOURCE_TOML + "silence_db = -50" + SOURCE_TOML + "dead_air_s = 5")
    source_options = [config.get_source_options(source) for source in config.sources]
    assert [(options.silence_db, options.dead_air_s) for options in source_options] == [(-50, 30), (-64, 5)]
