"""Evaluates a model on the test split, through the command line, and prints the card's genre and kind metrics."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from recipe.command_line import label_sources, run_cli
from recipe.corpus import CLIP_S, CorpusClip, read_clips
from recipe.degradation import build_degraded_copies
from recipe.genres import TAXONOMY
from streamgenre.events import AnyEvent, Segment
from streamgenre.output.tables import write_csv

TOP1_EXCLUDED_GENRES = ("latin", "world")
"""The test split has only two or three single-genre clips of each."""
BASELINE_GENRES = (
    "ambient blues classical country electronic folk hip-hop jazz latin metal pop reggae rock soul".split()
)
"""The genres for which the model card gives musicnn's or YAMNet's average precision."""


class _ClipLabels(NamedTuple):
    kind: str
    top1_genre: str


def _summarise_clip(events: Sequence[AnyEvent]) -> _ClipLabels:
    """Return the dominant kind, other than silence, and the best top-level genre of the first CLIP_S seconds."""
    kind_durations_s: dict[str, float] = defaultdict(float)
    genre_scores: dict[str, float] = defaultdict(float)
    for event in events:
        if isinstance(event, Segment) and event.kind != "silence" and event.start < CLIP_S:
            duration_s = min(event.end, CLIP_S) - event.start
            kind_durations_s[event.kind] += duration_s
            for genre, score in event.scores.items():
                if genre not in TAXONOMY:
                    genre_scores[genre] += score * duration_s
    return _ClipLabels(
        max(kind_durations_s, key=kind_durations_s.__getitem__, default="nothing"),
        max(genre_scores, key=genre_scores.__getitem__, default=""),
    )


def _read_labelled_clips(corpus: Path, split: str) -> list[CorpusClip]:
    return [clip for clip in read_clips(corpus, split, "music") if clip.genres and not clip.is_whole_song]


def _evaluate_clips(model_path: Path, clips: Sequence[CorpusClip], work_directory: Path) -> dict[str, Any]:
    """Return the JSON result of `streamgenre evaluate` on the first CLIP_S seconds of `clips`."""
    rows = [
        [clip.path.absolute(), CLIP_S, "|".join(clip.genres), "|".join(clip.dataset_clip.unknown), clip.artist]
        for clip in clips
    ]
    table_path, cache_directory = work_directory / "test.csv", work_directory / "cache"
    with table_path.open("w", encoding="utf-8") as file:
        write_csv([["path", "end", "genres", "unknown", "artist"], *rows], file)
    output = run_cli("evaluate", table_path, "--model", model_path, "--format", "json", "--cache-dir", cache_directory)
    return json.loads(output)["results"][0]


def print_genre_metrics(model_path: Path, corpus: Path, work_directory: Path) -> None:
    clips = _read_labelled_clips(corpus, "test")
    single_genre_clips = [clip for clip in clips if clip.single_genre not in (None, *TOP1_EXCLUDED_GENRES)]
    result = _evaluate_clips(model_path, single_genre_clips, work_directory)
    print(f"{len(single_genre_clips)} clips with one genre:", result["measures"], result["confusion"], sep="\n")
    result = _evaluate_clips(model_path, clips, work_directory)
    print(f"{len(clips)} labelled clips:", result["measures"])
    for label, row in result["per_label"].items():
        cells = " | ".join(f"{row[name]:.2f}" for name in ("average_precision", "roc_auc", "precision", "recall"))
        print(f"| {label} | {row['clips']} | {cells} |")
    mean = np.mean([result["per_label"][genre]["average_precision"] for genre in BASELINE_GENRES])
    print(f"mean average precision of the {len(BASELINE_GENRES)} baseline genres on {len(clips)} clips: {mean:.3f}")


def print_robustness_metrics(model_path: Path, corpus: Path, work_directory: Path) -> None:
    clips = read_clips(corpus, "test")
    copies = build_degraded_copies(corpus, work_directory / "degraded")
    copy_paths = [path for pairs in copies.values() for _, path in pairs]
    events = label_sources(model_path, [clip.path for clip in clips] + copy_paths)
    originals = {
        (kind, "clean"): [(clip, clip.path) for clip in clips if clip.kind == kind]
        for kind in ("music", "speech", "noise")
    }
    is_correct_overall = []
    for (kind, condition), pairs in (originals | copies).items():
        results = [
            (_summarise_clip(events[str(path)]), _summarise_clip(events[str(clip.path)])) for clip, path in pairs
        ]
        is_correct = [degraded.kind == kind for degraded, _ in results]
        line = f"{kind}, {condition}, {len(pairs)} clips: correct kind {np.mean(is_correct):.1%}"
        if kind == "music":
            is_unchanged = [degraded.top1_genre == original.top1_genre for degraded, original in results]
            line += f"; same top-1 genre {np.mean(is_unchanged):.1%}"
            is_top1_correct = [
                [labels.top1_genre == clip.single_genre for labels in result]
                for (clip, _), result in zip(pairs, results, strict=True)
                if clip.single_genre
            ]
            degraded_accuracy, clean_accuracy = np.mean(is_top1_correct, axis=0)
            line += f"; top-1 accuracy on {len(is_top1_correct)} {degraded_accuracy:.1%}, clean {clean_accuracy:.1%}"
        if kind != "noise":
            is_correct_overall += is_correct
        print(line)
    print(f"music or speech, all {len(is_correct_overall)} clips and copies: {np.mean(is_correct_overall):.2%}")
