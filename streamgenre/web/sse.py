"""`/api/events`: streams events to HTTP clients as server-sent events (SSE)."""

import asyncio
from collections.abc import Collection, Sequence
from contextlib import suppress

from aiohttp import web

from streamgenre.errors import ConfigError
from streamgenre.events import EVENT_TYPES, AnyEvent
from streamgenre.genres import require_label
from streamgenre.web.state import LiveState

MAX_CLIENT_COUNT = 200
MAX_UNSENT_EVENT_COUNT = 5000
KEEP_ALIVE_INTERVAL_S = 5.0
SEND_TIMEOUT_S = 20.0


class SseClient:
    """One client's filters and its queue of unsent messages. An empty filter matches every event."""

    def __init__(self, sources: Collection[str], types: Collection[str], genres: Collection[str]) -> None:
        self._sources = set(sources)
        self._types = set(types)
        self._genres = set(genres)
        self.unsent_messages: list[str] = []
        self.has_messages = asyncio.Event()

    def matches_event(self, event: AnyEvent) -> bool:
        return (
            (not self._sources or event.source in self._sources)
            and (not self._types or event.type in self._types)
            and (not self._genres or not self._genres.isdisjoint(getattr(event, "genres", ())))
        )


class SseClients:
    """All the clients of `/api/events`. A slow client is disconnected, and its unsent events are counted as dropped."""

    def __init__(self, state: LiveState) -> None:
        self._state = state
        self.clients: set[SseClient] = set()
        self.dropped_count = 0

    def send_events(self, events: Sequence[AnyEvent]) -> None:
        if not self.clients:
            return
        for event in events:
            recipients = [client for client in self.clients if client.matches_event(event)]
            message = f"data: {event.to_json()}\n\n" if recipients else ""
            for client in recipients:
                client.unsent_messages.append(message)
                client.has_messages.set()
                if len(client.unsent_messages) > MAX_UNSENT_EVENT_COUNT:
                    self._drop_client(client)

    def _drop_client(self, client: SseClient) -> None:
        self.clients.discard(client)
        self.dropped_count += len(client.unsent_messages)
        client.unsent_messages = []

    def _create_client(self, request: web.Request) -> SseClient:
        types = request.query.getall("type", [])
        if unknown := set(types) - set(EVENT_TYPES):
            raise ConfigError(f"the type {min(unknown)!r} is not one of {', '.join(EVENT_TYPES)}")
        genres = [require_label(name, self._state.health.genres) for name in set(request.query.getall("genre", []))]
        return SseClient(request.query.getall("source", []), types, genres)

    async def stream_events(self, request: web.Request) -> web.StreamResponse:
        if len(self.clients) >= MAX_CLIENT_COUNT:
            return web.json_response({"error": f"the limit of {MAX_CLIENT_COUNT} SSE clients is reached"}, status=503)
        client = self._create_client(request)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"})
        self.clients.add(client)
        try:
            await response.prepare(request)
            await self._send_messages(client, response)
        except TimeoutError:
            self._drop_client(client)
        except ConnectionError:
            pass
        finally:
            self.clients.discard(client)
        if request.transport:
            request.transport.abort()
        return response

    async def _send_messages(self, client: SseClient, response: web.StreamResponse) -> None:
        text = "retry: 1000\n\n"
        while client in self.clients:
            async with asyncio.timeout(SEND_TIMEOUT_S):
                await response.write(text.encode())
            with suppress(TimeoutError):
                async with asyncio.timeout(KEEP_ALIVE_INTERVAL_S):
                    await client.has_messages.wait()
            client.has_messages.clear()
            text = "".join(client.unsent_messages) or ":\n\n"
            client.unsent_messages = []
