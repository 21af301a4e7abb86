"""Fits the linear heads that map the two networks' features to genres.

musicnn and the FCN were trained on 200,000 songs and their probabilities are calibrated across genres, so they are used
wherever they have a tag. The corpus's labels are few and noisy: they only correct each head under a strong penalty, and
set the scale of the four genres that only YAMNet knows.

A head is an affine function of a feature vector, stored as an array of weights with the bias last.
"""

from collections.abc import Sequence

import numpy as np
from sklearn.linear_model import LogisticRegression

from recipe.corpus import CorpusClip
from recipe.encoder.export import ENCODER_WIDTH, KIND_COLUMNS
from recipe.genres import LABELS, TAXONOMY, TEACHER_TAG_WEIGHTS
from recipe.tagger.build import ExampleFeatures
from recipe.tagger.export import COMPONENT_COUNT
from streamgenre.arrays import Floats, Ints
from streamgenre.learners import UNKNOWN
from streamgenre.training.feature_table import build_target_matrix

GENRE_TAGS = {
    "alternative": ("alternative", "alternative rock", "indie rock"),
    "ambient": ("ambient",),
    "blues": ("blues",),
    "country": ("country",),
    "dance": ("dance",),
    "electronic": ("electronic", "electronica", "electro"),
    "folk": ("folk",),
    "funk": ("funk",),
    "hard rock": ("hard rock",),
    "hip-hop": ("Hip-Hop",),
    "house": ("House",),
    "jazz": ("jazz",),
    "metal": ("metal", "heavy metal"),
    "pop": ("pop",),
    "punk": ("punk",),
    "rock": ("rock", "classic rock"),
    "soul": ("soul", "rnb"),
}
"""The teachers' tags for each genre. Each ensemble member reads one, and the maximum score counts."""
MEMBER_COUNT = 3
SUPERVISED_GENRES = ("classical", "reggae", "latin", "world")
"""The genres that have no tag, and whose probabilities are fitted to the corpus's labels."""
UNCORRECTED_GENRES = ("alternative", "dance", "funk", "hard rock", "house", "pop", "punk")
"""In the corpus, these labels come from one collection's tags or from a few artists."""
RIDGE_PENALTY = 0.0005
INVARIANCE_WEIGHT = 0.5
"""The penalty on sensitivity to degradation. More makes the top-1 genre more stable, and less accurate on degraded
audio too."""
YAMNET_WEIGHT = 0.2
"""The weight of YAMNet's standardised score in a tag's standardised logit."""
CORRECTION_PENALTY = 80
CORRECTION_WEIGHT = 0.5
"""The share of the fitted correction that a tag's head gets."""
COMPONENT_COLUMNS = np.r_[KIND_COLUMNS[1] : ENCODER_WIDTH, -COMPONENT_COUNT:0]
"""Both networks' principal components, which a correction can use besides the teachers' outputs."""
UNPENALISED_SCALE = 30
"""Scaling a column by this makes its penalty negligible."""
UNLABELLED_SLOPE = 2.0
UNLABELLED_TAG_WEIGHT = 0.6
UNLABELLED_BIAS = -30
"""Gives a subgenre with no tag and no labels a probability near zero, until its bias is solved for."""


def _fit_invariant_heads(examples: ExampleFeatures, targets: Floats) -> Floats:
    """Return a head for each column of `targets` that is insensitive to the examples' perturbations."""
    mean = examples.vectors.mean(axis=0)
    centred, perturbations = examples.vectors - mean, examples.perturbations
    gram = centred.T @ centred
    gram += RIDGE_PENALTY * np.diag(gram.diagonal()) + INVARIANCE_WEIGHT * perturbations.T @ perturbations
    weights = np.linalg.solve(gram, centred.T @ targets)
    weights *= targets.std(axis=0) / (centred @ weights).std(axis=0)  # A regression would shrink the weaker tags.
    return np.c_[weights.T, targets.mean(axis=0) - mean @ weights]


class _HeadBuilder:
    """Builds genre heads as combinations of the heads that estimate the teachers' outputs."""

    def __init__(self, examples: ExampleFeatures, labelled_vectors: Floats, tag_names: list[str]) -> None:
        self._design_matrix = np.c_[labelled_vectors, np.ones(len(labelled_vectors))]
        self._constant_head = np.eye(self._design_matrix.shape[1])[-1]
        self._tag_heads = dict(zip(tag_names, _fit_invariant_heads(examples, examples.tag_logits), strict=True))
        self._yamnet_heads = dict(zip(LABELS, _fit_invariant_heads(examples, examples.yamnet_scores), strict=True))
        component_heads = _fit_invariant_heads(examples, examples.vectors[:, COMPONENT_COLUMNS])
        input_heads = [*self._tag_heads.values(), *self._yamnet_heads.values(), *component_heads]
        self._standardised_heads = np.array(list(map(self._standardise_head, input_heads)))

    def _standardise_head(self, head: Floats) -> Floats:
        values = self._design_matrix @ head
        return (head - values.mean() * self._constant_head) / values.std()

    def _fit_regression(self, prior_head: Floats, targets: Ints) -> tuple[float, Floats]:
        """Fit `targets` on all input heads. Return the unpenalised slope of `prior_head`, and the rest as a head."""
        input_heads = np.r_[[UNPENALISED_SCALE * prior_head], self._standardised_heads]
        is_known = targets != UNKNOWN
        regression = LogisticRegression(C=1 / CORRECTION_PENALTY, solver="newton-cholesky")
        weights = regression.fit(self._design_matrix[is_known] @ input_heads.T, targets[is_known]).coef_[0]
        remainder = weights[1:] @ input_heads[1:] + regression.intercept_[0] * self._constant_head
        return UNPENALISED_SCALE * weights[0], remainder

    def build_tag_head(self, tag: str, label: str, targets: Ints) -> Floats:
        """Adjust the ranking of `tag` with YAMNet's score and with `targets`, keeping its logits' mean and spread."""
        logits = self._design_matrix @ self._tag_heads[tag]
        head = (1 - YAMNET_WEIGHT) * self._standardise_head(self._tag_heads[tag])
        head = self._standardise_head(head + YAMNET_WEIGHT * self._standardise_head(self._yamnet_heads[label]))
        if label not in UNCORRECTED_GENRES:
            slope, remainder = self._fit_regression(head, targets)
            fitted_head = self._standardise_head(slope * head + remainder)
            head = self._standardise_head((1 - CORRECTION_WEIGHT) * head + CORRECTION_WEIGHT * fitted_head)
        return logits.std() * head + logits.mean() * self._constant_head

    def fit_supervised_head(self, label: str, targets: Ints) -> Floats:
        prior_head = self._standardise_head(self._yamnet_heads[label])
        slope, remainder = self._fit_regression(prior_head, targets)
        return slope * prior_head + remainder

    def build_unlabelled_head(self, label: str) -> Floats:
        """Blend YAMNet's score with the tags that are related to `label`, if there are any."""
        tag_heads = [
            weight * self._standardise_head(self._tag_heads[tag])
            for tag, weight in TEACHER_TAG_WEIGHTS[label].musicnn.items()
        ]
        related_head = self._standardise_head(np.sum(tag_heads, axis=0)) if tag_heads else 0
        head = (1 - UNLABELLED_TAG_WEIGHT) * self._standardise_head(self._yamnet_heads[label])
        head = self._standardise_head(head + UNLABELLED_TAG_WEIGHT * related_head)
        return UNLABELLED_SLOPE * head + UNLABELLED_BIAS * self._constant_head


def fit_genre_heads(
    examples: ExampleFeatures, clips: Sequence[CorpusClip], vectors: Floats, tag_names: list[str]
) -> Floats:
    """Return (MEMBER_COUNT, LABELS, features + 1). `vectors` has a row for each of the labelled `clips`."""
    builder = _HeadBuilder(examples, vectors, tag_names)
    targets = build_target_matrix([clip.dataset_clip for clip in clips], LABELS, TAXONOMY)
    heads = np.zeros((MEMBER_COUNT, len(LABELS), vectors.shape[1] + 1))
    for column, label in enumerate(LABELS):
        if tags := GENRE_TAGS.get(label):
            tag_heads = [builder.build_tag_head(tag, label, targets[:, column]) for tag in tags]
            heads[:, column] = [tag_heads[member % len(tags)] for member in range(MEMBER_COUNT)]
        elif label in SUPERVISED_GENRES:
            heads[:, column] = builder.fit_supervised_head(label, targets[:, column])
        else:
            heads[:, column] = builder.build_unlabelled_head(label)
    return heads
