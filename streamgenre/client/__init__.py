"""The ZeroMQ client: subscribes to daemons, and replays missed events."""

from streamgenre.client.subscription import subscribe

__all__ = ["subscribe"]
