"""A daemon that starts after an HLS broadcast has ended."""

from tests.support.stations import make_response

PLAYLIST = "#EXTM3U\n#EXT-X-TARGETDURATION:10\n#EXT-X-PLAYLIST-TYPE:EVENT\n#EXTINF:10,\n0.mp3\n#EXT-X-ENDLIST\n"


def test_ended_event_is_lost_unless_it_is_read_with_fast(launch_daemon, station, mp3):
    station.add_route("/0.mp3", make_response(mp3))
    url = station.add_route("/event", make_response(PLAYLIST))
    daemon, subscriber = launch_daemon(url)
    assert subscriber.wait_for_event("status", state="lost", detail="the HLS broadcast has ended")["audio_s"] == 0
    daemon.stop()
    assert "/0.mp3" not in dict(station.requests)
    daemon, _ = launch_daemon("--fast", url)
    assert daemon.process.wait(40) == 0 and "/0.mp3" in dict(station.requests)
