"""Reads a source to its end, for assertions."""

import numpy as np

from streamgenre.arrays import SAMPLE_RATE
from streamgenre.errors import SourceError
from streamgenre.sources.base import AudioGap, SourceSettings, StallMonitor, TitleChange
from streamgenre.sources.factory import open_source


class DecodedSource:
    """The samples, titles, gaps and error message of `location`, read for up to about `max_duration_s`."""

    def __init__(self, location, stall_s=10, max_duration_s=1e9, reconnect_state=None, **settings):
        self.monitor = StallMonitor(stall_s)
        self.error = None
        self.other_items = []
        blocks = [np.zeros(0)]
        try:
            for item in open_source(str(location), SourceSettings(**settings), self.monitor, reconnect_state):
                (blocks if isinstance(item, np.ndarray) else self.other_items).append(item)
                if len(blocks) > max_duration_s:
                    break
        except SourceError as error:
            self.error = str(error)
        self.samples = np.concatenate(blocks)
        self.duration_s = len(self.samples) / SAMPLE_RATE
        self.titles = [item.title for item in self.other_items if isinstance(item, TitleChange)]
        self.gaps_s = [item.duration_s for item in self.other_items if isinstance(item, AudioGap)]

    def has_music_duration(self, expected_s, tolerance_s=0.4):
        """Return whether there was no error, the duration is `expected_s`, and no second is silent."""
        rms_per_second = self.samples[: int(self.duration_s) * SAMPLE_RATE].reshape(-1, SAMPLE_RATE).std(axis=1)
        return self.error is None and abs(self.duration_s - expected_s) < tolerance_s and rms_per_second.min() > 0.01

    def __repr__(self):
        return f"DecodedSource({self.duration_s} s, {self.other_items}, error={self.error!r})"
