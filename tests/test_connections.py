"""Proxies, hosts with several IP addresses, certificate verification and request targets."""

import base64
import os
import socket
import ssl
import threading
from contextlib import closing
from urllib.parse import urljoin

import pytest
import urllib3
from hypothesis import given
from hypothesis import strategies as st

from streamgenre.errors import SourceError
from streamgenre.sources.base import StallMonitor
from streamgenre.sources.http.transport import _get_tls_context, open_connection
from streamgenre.sources.http.urls import join_url
from tests.support import find_free_port
from tests.support.decoded_source import DecodedSource
from tests.support.private_ca import create_server_context
from tests.support.proxy import Proxy
from tests.support.stations import StationServer, make_response, make_response_head

HLS_PLAYLIST = "#EXTM3U\n#EXT-X-TARGETDURATION:10\n#EXTINF:10,\n{}\n#EXT-X-ENDLIST\n"
REFERRERS = {
    "redirect": lambda url: make_response_head("HTTP/1.0 302 Found", Location=url),
    "playlist": lambda url: make_response(f"[playlist]\nFile1={url}\n"),
    "hls": lambda url: make_response(HLS_PLAYLIST.format(url)),
}
parametrize_referrers = pytest.mark.parametrize("make_referral", REFERRERS.values(), ids=REFERRERS)


@pytest.fixture(autouse=True)
def _clear_proxy_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def proxy(exit_stack):
    return exit_stack.enter_context(closing(Proxy()))


@pytest.fixture
def tls_context(tmp_path, monkeypatch, exit_stack):
    """A server context signed by a trusted private CA. New client contexts are strict, as on Python 3.13."""

    def make_strict(create_context):
        def create_strict_context(*args, **kwargs):
            context = create_context(*args, **kwargs)
            context.verify_flags |= ssl.VERIFY_X509_STRICT
            return context

        return create_strict_context

    for module, name in (ssl, "create_default_context"), (urllib3.connection, "create_urllib3_context"):
        monkeypatch.setattr(module, name, make_strict(getattr(module, name)))
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    _get_tls_context.cache_clear()
    exit_stack.callback(_get_tls_context.cache_clear)
    return create_server_context(tmp_path)


@parametrize_referrers
def test_proxy_credentials_do_not_reach_a_no_proxy_host(station, proxy, mp3, monkeypatch, make_referral):
    monkeypatch.setenv("http_proxy", proxy.get_url("ann:p%2Fä@ss@"))
    monkeypatch.setenv("no_proxy", "localhost")
    direct_url = station.add_route("/audio", make_response(mp3)).replace("127.0.0.1", "localhost")
    assert DecodedSource(station.add_route("/start", make_referral(direct_url))).has_music_duration(10)
    assert proxy.requests == [
        ("GET", station.get_url("/start"), "Basic " + base64.b64encode("ann:p/ä@ss".encode()).decode())
    ]
    assert not any("proxy-authorization" in headers for _, headers in station.requests)


@parametrize_referrers
@pytest.mark.parametrize("variable", ["http_proxy", "all_proxy"])
def test_proxy_credentials_do_not_reach_an_https_server(
    station, proxy, tls_context, mp3, monkeypatch, make_referral, variable
):
    monkeypatch.setenv(variable, proxy.get_url("ann:secret@"))
    with closing(StationServer(tls_context)) as https_station:
        url = station.add_route("/start", make_referral(https_station.add_route("/audio", make_response(mp3))))
        assert DecodedSource(url).has_music_duration(10)
    assert [method for method, *_ in proxy.requests] == (["GET", "CONNECT"] if variable == "all_proxy" else ["GET"])
    assert all(authorization for *_, authorization in proxy.requests)
    assert not any("proxy-authorization" in headers for _, headers in https_station.requests)


def test_scheme_proxy_overrides_all_proxy(station, proxy, mp3, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{find_free_port()}")
    monkeypatch.setenv("http_proxy", f"127.0.0.1:{proxy.port}")
    url = station.add_route("/audio", make_response(mp3))
    assert DecodedSource(url).has_music_duration(10) and len(proxy.requests) == 1


@pytest.mark.parametrize("variable", ["http_proxy", "ALL_PROXY"])
@pytest.mark.parametrize(
    ("value", "expected_error"),
    [
        ("socks5h://ann:secret@127.0.0.1:{port}", "SOCKS is not supported"),
        ("http://ann:secret/@127.0.0.1:{port}", "_proxy is not a valid URL"),
        ("http://localhost:{port}/secret@127.0.0.1:{port}", "_proxy is not a valid URL"),
        ("http://ann:secret@127.0.0.1:{port}", "the connection to the proxy failed"),
    ],
)
def test_unusable_proxy_is_not_bypassed(station, mp3, monkeypatch, variable, value, expected_error):
    monkeypatch.setenv(variable, value.format(port=find_free_port()))
    error = DecodedSource(url := station.add_route("/audio", make_response(mp3))).error
    assert expected_error in error and "secret" not in error and not station.requests
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert DecodedSource(url).error is None


@pytest.mark.parametrize("variable", ["rtsp_proxy", "all_proxy"])
def test_rtsp_is_refused_if_a_proxy_applies(monkeypatch, variable):
    url = f"rtsp://127.0.0.1:{find_free_port()}/camera"
    monkeypatch.setenv(variable, f"http://127.0.0.1:{find_free_port()}")
    assert f"{variable} is set" in DecodedSource(url).error
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert "RTSP failed" in DecodedSource(url).error


@parametrize_referrers
@pytest.mark.parametrize("is_proxied", [False, True])
def test_signed_urls_reach_the_server_unchanged(station, proxy, mp3, monkeypatch, make_referral, is_proxied):
    if is_proxied:
        monkeypatch.setenv("http_proxy", proxy.get_url())
    directory = "/%7eacl=%2f*//a|b/"
    references = ["a%41%3d;?sig=%2b%zz{1}[2]^`|%", "b;?"]
    for reference in references:
        station.requests.clear()
        station.add_route(directory + reference, make_response(mp3))
        assert DecodedSource(station.add_route(f"{directory}start?%7e", make_referral(reference))).error is None
        assert [target for target, _ in station.requests] == [f"{directory}start?%7e", directory + reference]
    assert len(proxy.requests) == (4 if is_proxied else 0)


@given(
    st.sampled_from(["http://h", "http://h/", "http://h/a/b/c?q"]),
    st.sampled_from(["", "/"]),
    st.lists(st.sampled_from(["x", "y.ts", ".", "..", "..z"]), max_size=5),
    st.sampled_from(["", "?k=../v"]),
)
def test_join_url_matches_urljoin_if_no_component_is_empty(base, root, segments, query):
    reference = root + "/".join(segments) + query
    assert join_url(base, reference) == urljoin(base, reference)


def test_join_url_keeps_a_reference_with_an_authority():
    assert join_url("https://h/a", "//other/b?") == "https://other/b?"
    assert join_url("https://h/a", " http://other//b/./c\n") == "http://other//b/./c"


@pytest.mark.parametrize("is_https", [False, True])
def test_https_proxy_with_a_private_ca_is_trusted(tls_context, mp3, monkeypatch, is_https):
    with closing(Proxy(tls_context)) as proxy, closing(StationServer(tls_context if is_https else None)) as station:
        monkeypatch.setenv("all_proxy", proxy.get_url())
        url = station.add_route("/audio", make_response(mp3))
        assert DecodedSource(url).has_music_duration(10) and len(proxy.requests) == 1


def test_certificates_are_verified_for_servers_and_proxies(station, tls_context, tmp_path, monkeypatch):
    with closing(StationServer(tls_context)) as https_station:
        assert "mismatch" in DecodedSource(https_station.get_url("/").replace("127.0.0.1", "localhost")).error
    untrusted_context = create_server_context(tmp_path / "untrusted")
    with closing(StationServer(untrusted_context)) as https_station, closing(Proxy(untrusted_context)) as proxy:
        assert "cannot be trusted" in DecodedSource(https_station.get_url("/")).error
        monkeypatch.setenv("all_proxy", proxy.get_url())
        for server in station, https_station:
            assert "cannot be trusted" in DecodedSource(server.get_url("/")).error
        assert not proxy.requests


@pytest.fixture
def unresponsive_port(exit_stack):
    """A port whose listen backlog is full, so that the kernel drops every SYN."""
    listener = exit_stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
    with pytest.raises(TimeoutError):
        for _ in range(16):
            exit_stack.enter_context(socket.create_connection(listener.getsockname(), 0.1))
    return listener.getsockname()[1]


@pytest.mark.parametrize("is_proxied", [False, True])
def test_last_ip_address_is_reached_after_unresponsive_ones(
    station, proxy, unresponsive_port, mp3, monkeypatch, is_proxied
):
    getaddrinfo = socket.getaddrinfo

    def resolve_host(host, port, *args):
        ports = [unresponsive_port, find_free_port(), unresponsive_port, port] if host == "localhost" else [port]
        return [result for port in ports for result in getaddrinfo("127.0.0.1", port, *args)]

    monkeypatch.setattr(socket, "getaddrinfo", resolve_host)
    url = station.add_route("/audio", make_response(mp3))
    if is_proxied:
        monkeypatch.setenv("http_proxy", f"http://localhost:{proxy.port}")
    assert DecodedSource(url if is_proxied else url.replace("127.0.0.1", "localhost")).has_music_duration(10)
    assert len(proxy.requests) == is_proxied


def test_pending_connection_times_out_or_is_cancelled(unresponsive_port):
    assert DecodedSource(f"http://127.0.0.1:{unresponsive_port}/", stall_s=0.3).error == "no audio for 0.3 s"
    monitor = StallMonitor(3600)
    threading.Timer(0.1, monitor.cancelled.set).start()
    with pytest.raises(SourceError, match="stopped"):
        open_connection("127.0.0.1", unresponsive_port, 3600, monitor)
