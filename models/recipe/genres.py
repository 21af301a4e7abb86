"""The bundled model's labels, and the teachers' scores for them."""

from typing import NamedTuple

import numpy as np

from streamgenre.arrays import Floats
from streamgenre.genres import DEFAULT_TAXONOMY, restrict_taxonomy
from streamgenre.model.scorers import logit, sigmoid

MUSICNN_WEIGHT = 0.62
"""musicnn's weight in the blend of the two teachers' scores."""


class TagWeights(NamedTuple):
    """The teachers' labels that indicate a genre, with their weights."""

    musicnn: dict[str, float]
    yamnet: dict[str, float]


TEACHER_TAG_WEIGHTS = {
    "alternative": TagWeights(
        {"alternative": 1, "alternative rock": 1, "indie rock": 0.6}, {"Grunge": 1, "Independent music": 1}
    ),
    "ambient": TagWeights({"ambient": 1}, {"Ambient music": 1, "New-age music": 1}),
    "blues": TagWeights({"blues": 1}, {"Blues": 1}),
    "classical": TagWeights({}, {"Classical music": 1}),
    "country": TagWeights({"country": 1}, {"Country": 1}),
    "dance": TagWeights({"dance": 1}, {"Dance music": 1, "Electronic dance music": 1}),
    "disco": TagWeights({"dance": 1, "70s": 0.7, "80s": 0.3, "funk": 0.4, "soul": 0.3}, {"Disco": 1}),
    "electronic": TagWeights({"electronic": 1, "electronica": 1}, {"Electronic music": 1}),
    "folk": TagWeights({"folk": 1}, {"Folk music": 1}),
    "funk": TagWeights({"funk": 1}, {"Funk": 1}),
    "hard rock": TagWeights({"hard rock": 1}, {"Rock music": 1, "Heavy metal": 0.5}),
    "hip-hop": TagWeights({"Hip-Hop": 1}, {"Hip hop music": 1, "Rapping": 0.5}),
    "house": TagWeights({"House": 1}, {"House music": 1}),
    "jazz": TagWeights({"jazz": 1}, {"Jazz": 1}),
    "latin": TagWeights({}, {"Music of Latin America": 1, "Salsa music": 1}),
    "metal": TagWeights({"metal": 1, "heavy metal": 0.5}, {"Heavy metal": 1}),
    "opera": TagWeights({}, {"Opera": 1}),
    "pop": TagWeights({"pop": 1}, {"Pop music": 1}),
    "punk": TagWeights({"punk": 1}, {"Punk rock": 1}),
    "reggae": TagWeights({}, {"Reggae": 1}),
    "rock": TagWeights({"rock": 1}, {"Rock music": 1}),
    "soul": TagWeights({"soul": 1, "rnb": 0.6, "funk": 0.4}, {"Soul music": 1, "Rhythm and blues": 1}),
    "techno": TagWeights({"electronic": 1, "electro": 1, "House": 0.5}, {"Techno": 1}),
    "world": TagWeights(
        {},
        dict.fromkeys(("Middle Eastern music", "Music of Africa", "Music of Asia", "Traditional music", "Flamenco"), 1),
    ),
}
LABELS = tuple(TEACHER_TAG_WEIGHTS)
TAXONOMY = restrict_taxonomy(DEFAULT_TAXONOMY, LABELS)
GENRE_TAG_COLUMNS = [0, 1, 2, 4, 6, 9, 11, 15, 20, 24, 26, 27, 28, 33, 36, 40, 48]
"""The columns of musicnn's tags that are labels of the bundled model."""


def _standardise_columns(values: Floats) -> Floats:
    return (values - values.mean(axis=0)) / (values.std(axis=0) + 1e-9)


def _combine_columns(values: Floats, column_names: list[str], weights: dict[str, float]) -> Floats:
    """Return the standardised weighted sum of the standardised columns that `weights` names."""
    columns = _standardise_columns(values[:, [column_names.index(name) for name in weights]])
    return _standardise_columns(columns @ np.array(list(weights.values()), float))


def compute_yamnet_scores(logits: Floats, yamnet_labels: list[str]) -> Floats:
    """Convert YAMNet's logits, (excerpts, seconds, classes), to standardised scores, (excerpts, LABELS)."""
    patches = np.sqrt(sigmoid(logits.astype(np.float32))).reshape(len(logits), -1, 3, len(yamnet_labels)).mean(axis=2)
    log_odds = logit(patches).mean(axis=1)
    return np.array([_combine_columns(log_odds, yamnet_labels, tags.yamnet) for tags in TEACHER_TAG_WEIGHTS.values()]).T


def compute_teacher_scores(music: dict[str, Floats], musicnn_labels: list[str], yamnet_labels: list[str]) -> Floats:
    """Return (excerpts, LABELS): the teachers' log-odds, each standardised, then blended and standardised again."""
    log_odds = logit(music["tags"]).mean(axis=1)
    columns = [_combine_columns(log_odds, musicnn_labels, tags.musicnn) for tags in TEACHER_TAG_WEIGHTS.values()]
    yamnet_scores = compute_yamnet_scores(music["logits"], yamnet_labels)
    return _standardise_columns(MUSICNN_WEIGHT * np.array(columns).T + (1 - MUSICNN_WEIGHT) * yamnet_scores)
