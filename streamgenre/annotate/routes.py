"""The HTTP routes of the listening test. Listeners never see a file's name or tags."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
from aiohttp import web

from streamgenre.annotate.digests import compute_file_digest
from streamgenre.annotate.directory import TrackDirectory
from streamgenre.annotate.excerpts import Excerpt, shuffle_for_listener
from streamgenre.annotate.playback import render_excerpt_wav
from streamgenre.annotate.results import find_offered_genre
from streamgenre.annotate.votes import VoteStore
from streamgenre.errors import ConfigError, SourceError
from streamgenre.genres import normalize_name
from streamgenre.web.server import make_index_route

MAX_NAME_LENGTH = 80


class _VoteRequest(msgspec.Struct):
    listener: str
    excerpt: int
    genre: str


def _parse_listener_name(name: str) -> str:
    name = normalize_name(name)
    if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise ConfigError(f"a name must have 1 to {MAX_NAME_LENGTH} printable characters")
    return name


@dataclass(frozen=True)
class ListeningTest:
    """Serves excerpts and records votes. A listener rest_settings for `rest_s` after every `rest_every` votes."""

    directory: TrackDirectory
    votes: VoteStore
    excerpts: Sequence[Excerpt]
    genres: Sequence[str]
    rest_every: int
    rest_s: int

    def get_routes(self) -> list[web.RouteDef]:
        return [
            make_index_route("annotate.html"),
            web.get("/api/test", self._get_test),
            web.post("/api/vote", self._post_vote),
            web.get(r"/audio/{id:[0-9]{1,9}}", self._get_audio),
        ]

    def _get_excerpt(self, excerpt_id: int) -> Excerpt:
        if excerpt := next((excerpt for excerpt in self.excerpts if excerpt.id == excerpt_id), None):
            return excerpt
        raise ConfigError("the excerpt is no longer in the test; reload this page")

    async def _get_test(self, request: web.Request) -> web.Response:
        listener = _parse_listener_name(request.query.get("listener", ""))
        genre_by_excerpt_id = {
            excerpt_id: find_offered_genre(genre, self.genres)
            for excerpt_id, genre in self.votes.get_listener_votes(listener).items()
        }
        excerpts = [
            {"id": excerpt.id, "vote": genre_by_excerpt_id.get(excerpt.id)}
            for excerpt in shuffle_for_listener(self.excerpts, listener)
        ]
        rest_settings = {"rest_every": self.rest_every, "rest_s": self.rest_s}
        return web.json_response({"listener": listener, "genres": self.genres, "excerpts": excerpts, **rest_settings})

    async def _post_vote(self, request: web.Request) -> web.Response:
        try:
            vote = msgspec.json.decode(await request.read(), type=_VoteRequest)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"invalid vote request: {error}") from None
        if vote.genre not in self.genres:
            raise ConfigError("the genre is no longer among the choices; reload this page")
        self.votes.cast_vote(_parse_listener_name(vote.listener), self._get_excerpt(vote.excerpt).id, vote.genre)
        return web.json_response({"saved": True})

    async def _get_audio(self, request: web.Request) -> web.Response:
        excerpt = self._get_excerpt(int(request.match_info["id"]))
        return web.Response(body=await asyncio.to_thread(self._render_audio, excerpt), content_type="audio/wav")

    def _render_audio(self, excerpt: Excerpt) -> bytes:
        path = self.directory.path / excerpt.track
        try:
            content_digest = compute_file_digest(path, self.directory.digests.get(excerpt.track)).content_digest
        except OSError:
            raise SourceError("its file has been moved or deleted since the test began") from None
        if content_digest != excerpt.content_digest:
            raise SourceError("its file has been replaced since the test began")
        return render_excerpt_wav(path, excerpt.start, excerpt.end)
