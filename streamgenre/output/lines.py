"""Formats events as human-readable lines."""

from streamgenre.events import Alert, AnyEvent, Change, Segment, Status, Title, Turn, Window
from streamgenre.kinds import NON_MUSIC_CATEGORIES
from streamgenre.text import format_duration, to_printable


def format_labels(event: Window | Change | Segment) -> str:
    """Return the genres without scores, or the kind if there are none."""
    return ", ".join(event.genres) or event.kind


def format_now_playing(status: Status) -> str:
    """Return the labels, confidence and title of the open segment, or an empty string if its kind is unknown."""
    if not status.kind:
        return ""
    labels = ", ".join(status.genres) or status.kind
    return labels + _format_details(status)


def format_alert_headline(alert: Alert) -> str:
    """Return a one-line summary of `alert`, such as "fm: stream lost"."""
    return f"{alert.source}: {_format_alert_condition(alert)}"


def format_event(event: AnyEvent | Turn) -> str:
    if isinstance(event, Segment):
        if event.dead_air:
            labels = f"{event.kind:<8}(dead air{_format_detail(event.detail)})"
        else:
            labels = _format_scored_labels(event)
        text = f"{format_duration(event.start):>7} - {format_duration(event.end):<7} {labels}"
        text += _format_details(event)
    elif isinstance(event, Window):
        text = f"{format_duration(event.end):>7}   window  {_format_scored_labels(event)}  {event.level_db:.0f} dB"
        text += f"  (dead air{_format_detail(event.dead_air)})" if event.dead_air else ""
    elif isinstance(event, Change):
        text = f"{format_duration(event.start):>7}   begins  {_format_scored_labels(event)}"
        text += _format_details(event)
    elif isinstance(event, Title):
        text = f"{format_duration(event.start):>7}   title   {event.title}"
    elif isinstance(event, Alert):
        text = f"{'':>7}   alert   {_format_alert_condition(event)}{_format_detail(event.detail)}"
    elif isinstance(event, Turn):
        text = f"{event.state} {event.genre}"
    else:
        text = f"{'':>7}   status  {event.state}{_format_detail(event.detail)}"
        text += f"; now {format_now_playing(event)}" if event.kind else ""
    return to_printable(text.rstrip())


def _format_scored_labels(event: Window | Change | Segment) -> str:
    scores = {} if isinstance(event, Change) else event.scores
    genres = ", ".join(f"{genre} {scores[genre]:.2f}" if genre in scores else genre for genre in event.genres)
    is_unsure = event.kind == "music" and (isinstance(event, Window) or event.category not in NON_MUSIC_CATEGORIES)
    return f"{event.kind:<8}{genres or ('(unsure)' if is_unsure else '')}"


def _format_details(event: Change | Segment | Status) -> str:
    """Return the confidence, the title and the track, as far as `event` has them."""
    noun = event.category if event.category in NON_MUSIC_CATEGORIES else "track"
    track = f"  ({noun} {event.track_id})" if event.track_id else ""
    return _format_confidence(event.confidence) + _format_title(event.title) + track


def _format_confidence(confidence: float | None) -> str:
    return "" if confidence is None else f"  ({confidence:.0%} sure)"


def _format_title(title: str | None) -> str:
    return f"  [{title}]" if title else ""


def _format_detail(detail: str | None) -> str:
    return f": {detail}" if detail else ""


def _format_alert_condition(alert: Alert) -> str:
    if alert.rule == "quota":
        return f'quota "{alert.quota}" at risk' if alert.state == "raised" else f'quota "{alert.quota}" cleared'
    condition = "dead air" if alert.rule == "dead_air" else "stream lost"
    return condition if alert.state == "raised" else f"{condition} cleared"
