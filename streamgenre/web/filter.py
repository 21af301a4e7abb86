"""Parses and applies the text of the page's filter box."""

import re
from collections.abc import Collection, Sequence
from typing import get_args

from streamgenre.events import KINDS, State
from streamgenre.genres import find_label, format_suggestion
from streamgenre.web.view_models import SourceCard

MAX_FILTER_LENGTH = 200
MAX_LABEL_WORD_COUNT = 3
ALERT_LABEL = "alert"
_QUOTES = '"\u201c\u201d'
_TERM_PATTERN = re.compile(f"[{_QUOTES}]([^{_QUOTES}]*)[{_QUOTES}]?|([^\\s,{_QUOTES}]+)")


class SourceFilter:
    """A conjunction of search terms.

    A genre, kind or state matches the sources that currently have it. Any other word, and any quoted text, matches a
    substring of the source's name or title.
    """

    def __init__(self, text: str, genres: Collection[str]) -> None:
        self._text = text[:MAX_FILTER_LENGTH].strip()
        self._known_labels = [*genres, *KINDS, *get_args(State), ALERT_LABEL]
        self._labels: list[str] = []
        terms = _TERM_PATTERN.findall(self._text)
        self._substrings = [quoted.casefold() for quoted, _ in terms if quoted]
        words = [word for _, word in terms if word]
        while words:
            words = self._consume_term(words)

    def _consume_term(self, words: list[str]) -> list[str]:
        """Consume the longest prefix of `words` that is a label ("hard rock"), or else one word. Return the rest."""
        for word_count in range(MAX_LABEL_WORD_COUNT, 0, -1):
            if label := find_label(" ".join(words[:word_count]), self._known_labels):
                self._labels.append(label)
                return words[word_count:]
        self._substrings.append(words[0].casefold())
        return words[1:]

    def matches_card(self, card: SourceCard) -> bool:
        if not self._text:
            return True
        card_labels = {card.state, card.kind, *card.labels, ALERT_LABEL if card.alerts else None}
        card_text = f"{card.source}\n{card.note}".casefold()
        return card_labels.issuperset(self._labels) and all(substring in card_text for substring in self._substrings)

    def describe_result(self, matches: Sequence[SourceCard], cards: Sequence[SourceCard]) -> str:
        """Describe how the filter was parsed and how many `cards` matched, with a hint if it may be mistyped."""
        if not (self._labels or self._substrings):
            return ""
        conditions = [f"{label.replace('dead_air', 'dead air')} now" for label in self._labels]
        conditions += [f'"{substring}" in the name or title' for substring in self._substrings]
        count_text = f"{len(matches)} of {len(cards)} sources" if matches else "No source matches"
        sentence = f"{count_text}: {', '.join(conditions)}"
        if not matches and not self._labels:
            candidates = [*self._known_labels, *(card.source for card in cards)]
            return sentence + (format_suggestion(self._text, candidates) or ".")
        if self._labels and any(self._text.casefold() in card.source.casefold() for card in cards):
            return f'{sentence}. To search names, type "{self._text}" in quotes.'
        return f"{sentence}."
