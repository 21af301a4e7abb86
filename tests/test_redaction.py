"""Passwords that contain unescaped URL delimiters."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamgenre.settings.source_names import assign_source_names, parse_source_argument
from streamgenre.sources.location import redact_location
from streamgenre.text import redact_urls

PASSWORD_PARTS = st.lists(st.sampled_from([*"/?#@:;&=%'\"([, \t", "987", "zq", "?zq=", "@zq"]), max_size=8)


@settings(max_examples=500)
@given(
    st.sampled_from(["http://", "rtsp://", "icy://", ""]),
    st.sampled_from(["ann", "ann.lee", "ann@mail.example", ""]),
    st.sampled_from(["", "987", "987/", "987?", "987#"]),
    PASSWORD_PARTS,
    st.sampled_from(["host/", "host:8000", "radio.example/live?token=zq", "127.0.0.1:8000/live", "[::1]/a"]),
)
def test_every_part_of_a_password_is_redacted(scheme, user_name, prefix, password_parts, suffix):
    password = prefix + "".join(password_parts)
    location = f"{scheme}{user_name}:{password}@{suffix}"
    (source,) = assign_source_names([parse_source_argument(location)])
    outputs = [redact_location(location), source.name]
    if len(password.split(" ")) == 1:  # In a message, a space may end the URL.
        outputs.append(redact_urls(f"cannot open {location}: HTTP 403"))
    assert not any(secret in output for output in outputs for secret in ("987", "zq")), outputs


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("http://ann:123/abc@host/", "http://host/"),
        ("ann:123/abc@host/live", "host/live"),
        ("(http://ann:123 abc@host/live)", "(http://host/live)"),
        ("http://ann:123/a?b=c@host/live", "http://***"),
        ("http://a:1/b@one/ and http://c:2/d@two/", "http://one/ and http://two/"),
        ("http://127.0.0.1:80/relay/http://ann:123/abc@host/", "http://127.0.0.1:80/relay/http://host/"),
        ("http://radio.example:80/live?user=ann@mail.example", "http://radio.example:80/live?user=***"),
    ],
)
def test_ambiguous_userinfo_is_redacted(text, expected):
    assert redact_urls(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "http://radio.example/show@night.mp3",
        "http://radio.example:8000/i/live_1@12345/master.m3u8",
        "http://192.0.2.1:8000/show@night.mp3",
        "http://icecast:8000/live: HTTP 401 Unauthorized; put user:password@ in the URL",
        "http://radio.example:8000/live is down; notified ann@mail.example",
    ],
)
def test_text_without_a_password_is_unchanged(text):
    assert redact_urls(text) == text
