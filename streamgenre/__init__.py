"""Labels audio streams by genre, segment by segment. docs/python.md describes the public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from streamgenre.client import subscribe
    from streamgenre.client.status import now
    from streamgenre.client.turns import turns
    from streamgenre.errors import StreamgenreError
    from streamgenre.events import Alert, Change, Event, Segment, Status, Title, Turn, Window
    from streamgenre.labelling import label
    from streamgenre.model.serialization import load_model
    from streamgenre.pipeline.labeler import Labeler
    from streamgenre.pipeline.options import Options

__version__ = "0.4.0"
__all__ = [
    "Alert",
    "Change",
    "Event",
    "Labeler",
    "Options",
    "Segment",
    "Status",
    "StreamgenreError",
    "Title",
    "Turn",
    "Window",
    "label",
    "load_model",
    "now",
    "subscribe",
    "turns",
]
_MODULES_BY_NAME = {
    "label": "labelling",
    "subscribe": "client",
    "now": "client.status",
    "turns": "client.turns",
    "load_model": "model.serialization",
    "Labeler": "pipeline.labeler",
    "Options": "pipeline.options",
    "StreamgenreError": "errors",
}
"""The module that defines each public name. The other names are in `events`."""


def __getattr__(name: str) -> Any:
    """Import a public name on first access, so that the command line starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'streamgenre' has no attribute {name!r}")
    return getattr(import_module(f"streamgenre.{_MODULES_BY_NAME.get(name, 'events')}"), name)
