"""Measures the error rates that a model file stores."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import compress

from streamgenre.genres import Parents, get_primary_lineage
from streamgenre.model.error_rates import ConfusionCounts
from streamgenre.training import folds
from streamgenre.training.auxiliary import AuxiliaryTable
from streamgenre.training.cross_validation import CrossValidationPlan, predict_out_of_fold
from streamgenre.training.feature_table import FeatureTable
from streamgenre.training.parallel import TaskRunner

FOLD_COUNT = 3
MIN_GROUP_COUNT = 30
"""With fewer artists or tracks that have one top-level genre, the rates would be too noisy to use."""

Observation = tuple[str, str, str, float]
"""A collection, a true label, a predicted label, and a number of clips."""


def count_confusions(observations: Iterable[Observation]) -> ConfusionCounts:
    totals: dict[tuple[str, str, str], float] = defaultdict(float)
    for collection, true_label, predicted_label, clip_count in observations:
        totals[collection, true_label, predicted_label] += clip_count
    counts: ConfusionCounts = {}
    for (collection, true_label, predicted_label), clip_count in sorted(totals.items()):
        counts.setdefault(collection, {}).setdefault(true_label, {})[predicted_label] = max(round(clip_count, 2), 0.01)
    return counts


def pair_genres(true_genres: Collection[str], predicted_genres: Sequence[str], parents: Parents) -> tuple[str, str]:
    """Return the true and the predicted label of a clip with one top-level genre, each as specific as it can be.

    Of several true subgenres, the predicted one is taken.
    """
    predicted_label = get_primary_lineage(predicted_genres, parents)[-1]
    ranked_genres = sorted(true_genres, key=lambda genre: (genre != predicted_label, genre))
    return get_primary_lineage(ranked_genres, parents)[-1], predicted_label


def cross_validate_genre_errors(
    table: FeatureTable, plan: CrossValidationPlan, runner: TaskRunner, auxiliary_tables: Sequence[AuxiliaryTable] = ()
) -> ConfusionCounts:
    """Return the confusion matrix of `plan`'s only learner on held-out clips, or no counts if there are too few."""
    group_ids = folds.assign_groups(table.clips, plan.split)
    single_genres = table.get_single_genres()
    if len(set(compress(group_ids, single_genres))) < MIN_GROUP_COUNT:
        return {}
    fold_ids = folds.assign_folds(group_ids, plan.fold_count, plan.split, plan.seed)
    (held_out,) = predict_out_of_fold(table, fold_ids, plan, runner, auxiliary_tables).values()
    parents = {label: table.taxonomy.get(label) for label in table.labels}
    row_counts = Counter(table.clips)
    rows = compress(zip(table.clips, table.targets == 1, held_out.clip_predictions, strict=True), single_genres)
    return count_confusions(
        (table.name, *pair_genres([*compress(table.labels, is_true)], prediction.genres, parents), 1 / row_counts[clip])
        for clip, is_true, prediction in rows
        if prediction.genres
    )
