"""Fine-tuning (`train --extend`) on five clips per genre, from a dataset held out of the model's background."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from benchmarks.common import BenchmarkContext, print_result
from streamgenre import load_model
from streamgenre.model.model import Model
from streamgenre.model.predictors import Prediction
from streamgenre.training.datasets.base import Clip, Dataset
from streamgenre.training.feature_table import FeatureTable, FeatureTableBuilder
from streamgenre.training.fine_tuning import build_training_examples, fine_tune, sample_background
from streamgenre.training.metrics import predict_clips
from streamgenre.training.parallel import TaskRunner

HELD_OUT_DATASETS = ("musifeast17", "panda4q")
EXAMPLES_PER_GENRE = 5
MIN_CLIPS_PER_GENRE = 12
UNTUNED_GENRE_COUNT = 3
TRIAL_COUNT = 20

_Accuracies = dict[str, tuple[float, float]]
"""Maps a scenario's name to its top-1 accuracy before and after fine-tuning."""


def _build_feature_table(context: BenchmarkContext, model: Model) -> FeatureTable:
    """Extract features from the first 30 s of each clip with known genres. `Clip.album` holds its dataset's name."""
    clips = []
    for row in context.read_clip_rows():
        if row["genres"] and row["kind"] == "music" and "Pop/Rock" not in row["source_labels"]:
            path = context.corpus_directory / row["path"]
            clips.append(replace(Clip.from_labels(path, row["genres"].split("|"), row["artist"], row["set"]), end_s=30))
    builder = FeatureTableBuilder(context.work_directory / "features", TaskRunner())
    return build_training_examples(model, builder(Dataset("corpus", clips), model.features))


def _compute_accuracy(model: Model, table: FeatureTable, genres: Sequence[str]) -> float:
    """Return the top-1 accuracy on single-genre clips, macro-averaged over those of `genres` that occur."""
    predicted = np.array([prediction.top1_genre for prediction in predict_clips(model, table.features)])
    targets = np.array(table.get_single_genres())
    return fmean(np.mean(predicted[targets == genre] == genre) for genre in genres if genre in targets)


def _remove_genre(model: Model, genre: str) -> Model:
    """Return a copy of `model` without `genre` and its subgenres."""
    labels = [label for label in model.labels if genre not in (label, model.taxonomy.get(label))]
    columns = [model.labels.index(label) for label in labels]
    return replace(
        model,
        genre_predictor=lambda features: Prediction(*(array[:, columns] for array in model.genre_predictor(features))),
        labels=tuple(labels),
        taxonomy={child: parent for child, parent in model.taxonomy.items() if child in labels},
    )


def _run_trial(model: Model, table: FeatureTable, genres: list[str], seed: int) -> _Accuracies:
    """Sample training examples, and evaluate each scenario on the clips of the remaining artists."""
    rng = np.random.default_rng(seed)
    targets = np.array(table.get_single_genres())
    example_rows = {
        genre: rng.choice(np.flatnonzero(targets == genre), EXAMPLES_PER_GENRE, replace=False) for genre in genres
    }
    training_artists = {table.clips[row].artist for rows in example_rows.values() for row in rows}
    test_table = table.select_rows(np.array([clip.artist not in training_artists for clip in table.clips]))

    def evaluate_fine_tuning(base_model: Model, tuned_genres: Sequence[str], **scenarios: Sequence[str]) -> _Accuracies:
        examples = table.select_rows(np.concatenate([example_rows[genre] for genre in tuned_genres]))
        tuned_model = fine_tune(base_model, build_training_examples(base_model, examples))
        return {
            name: (
                _compute_accuracy(base_model, test_table, test_genres),
                _compute_accuracy(tuned_model, test_table, test_genres),
            )
            for name, test_genres in scenarios.items()
        }

    shuffled_genres = rng.permutation(genres).tolist()
    untuned_genres, tuned_genres = shuffled_genres[:UNTUNED_GENRE_COUNT], shuffled_genres[UNTUNED_GENRE_COUNT:]
    new_genre = genres[seed % len(genres)]
    other_genres = [genre for genre in genres if genre != new_genre]
    reduced_model = _remove_genre(model, new_genre)
    return (
        evaluate_fine_tuning(model, genres, all_fine_tuned=genres)
        | evaluate_fine_tuning(model, tuned_genres, fine_tuned=tuned_genres, not_fine_tuned=untuned_genres)
        | evaluate_fine_tuning(reduced_model, [new_genre], one_new_genre=[new_genre], the_other_genres=other_genres)
    )


def main(context: BenchmarkContext) -> None:
    bundled_model = load_model()
    corpus_table = _build_feature_table(context, bundled_model)
    for dataset_name in HELD_OUT_DATASETS:
        is_held_out = np.array([clip.album == dataset_name for clip in corpus_table.clips])
        model = replace(bundled_model, background=sample_background(bundled_model, corpus_table.features[~is_held_out]))
        held_out_table = corpus_table.select_rows(is_held_out)
        clip_counts = Counter(held_out_table.get_single_genres())
        genres = [genre for genre, clip_count in clip_counts.items() if genre and clip_count >= MIN_CLIPS_PER_GENRE]
        trials = [_run_trial(model, held_out_table, genres, seed) for seed in range(TRIAL_COUNT)]
        for scenario in trials[0]:
            base_accuracy, tuned_accuracy = np.mean([trial[scenario] for trial in trials], axis=0)
            print_result(
                f"{dataset_name}, {len(genres)} genres: {scenario.replace('_', ' ')}",
                f"top-1 accuracy {base_accuracy:.3f} to {tuned_accuracy:.3f}",
            )
