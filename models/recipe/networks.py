"""Trains what the two networks learn after the encoder's distillation: the kind head, and the tagger's body."""

from pathlib import Path

import numpy as np

from recipe.corpus import read_clips, read_songs, shuffle_clips
from recipe.encoder.trunk import attach_head, extract_trunk
from recipe.kinds.examples import render_kind_examples
from recipe.kinds.training import train_kind_head
from recipe.tagger.build import ExampleFeatures, build_tagger, calibrate_stem
from recipe.tagger.examples import render_music_examples
from recipe.tagger.network import TaggerBody
from recipe.tagger.training import fine_tune_body, load_training_set
from recipe.teachers import TeacherPaths, load_teachers
from streamgenre.dsp.features import Features
from streamgenre.dsp.networks import Encoder


def build_features(
    encoder: Encoder, corpus: Path, teacher_paths: TeacherPaths, work_directory: Path, step_count: int, job_count: int
) -> tuple[Features, ExampleFeatures]:
    """Return the model's features, from the trunk of `encoder` and a tagger that is trained for `step_count` steps."""
    teachers, trunk, directory = load_teachers(teacher_paths), extract_trunk(encoder), work_directory / "examples"
    clips = read_clips(corpus, "train", "music")
    stem_graph = calibrate_stem(teachers.musicnn, clips)
    music = shuffle_clips(clips + read_songs(corpus, "train"), np.random.default_rng(0))
    render_music_examples(music, teacher_paths, stem_graph.SerializeToString(), trunk, directory, job_count)
    render_kind_examples(corpus, trunk, directory, job_count)
    kind_head = train_kind_head(directory)
    training_set, body = load_training_set(directory, teachers), TaggerBody(teachers.musicnn)
    fine_tune_body(training_set, body, work_directory / "tagger.pt", step_count)
    tagger, examples = build_tagger(stem_graph, body, kind_head, training_set, directory)
    return Features(attach_head(trunk, kind_head), tagger=tagger), examples
