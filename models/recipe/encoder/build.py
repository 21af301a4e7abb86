"""Builds the encoder, from the corpus to its ONNX graph."""

from pathlib import Path

import numpy as np
import torch

from recipe.corpus import read_clips
from recipe.encoder.batches import BatchSampler
from recipe.encoder.correction import fit_correction_matrix
from recipe.encoder.distillation import train_student
from recipe.encoder.excerpts import render_excerpts
from recipe.encoder.export import (
    ENCODER_WIDTH,
    compute_hidden_states,
    enable_batching,
    export_encoder,
    fit_output_layer,
)
from recipe.encoder.invariance import compute_hidden_perturbations
from recipe.genres import compute_teacher_scores
from recipe.teachers import TeacherPaths, load_teachers
from streamgenre.dsp.networks import Encoder
from streamgenre.dsp.spectrum import FRAME_SAMPLES, FrontEnd
from streamgenre.sources.samples import read_samples


def build_encoder(
    corpus: Path, teacher_paths: TeacherPaths, work_directory: Path, step_count: int, job_count: int
) -> Encoder:
    render_excerpts(corpus, teacher_paths, work_directory / "excerpts", job_count)
    musicnn, yamnet, _ = load_teachers(teacher_paths)
    sampler = BatchSampler(work_directory / "excerpts", musicnn)
    student = train_student(sampler, work_directory / "encoder.pt", step_count, job_count)

    music = sampler.music
    hidden_states = compute_hidden_states(student, music["mel"])
    mean_states = hidden_states.mean(axis=1)
    perturbations = compute_hidden_perturbations(student, music, hidden_states)
    teacher_scores = compute_teacher_scores(music, musicnn.labels, yamnet.labels)
    output_layer = fit_output_layer(student, mean_states, perturbations, teacher_scores)

    unaltered_pairs = np.flatnonzero(music["altered"] == 0).reshape(-1, 2)  # Each clip has two unaltered excerpts.
    clips_by_key = {clip.key: clip for clip in read_clips(corpus, "train", "music")}
    with torch.no_grad():
        features = output_layer(torch.from_numpy(mean_states[unaltered_pairs].mean(axis=1))).numpy().astype(float)
    correction = fit_correction_matrix([clips_by_key[key] for key in music["clip"][unaltered_pairs[:, 0]]], features)
    for parameter in output_layer.parameters():
        parameter.data = torch.from_numpy(correction.T).float() @ parameter.data

    calibration_audio = (read_samples(clip.path) for clip in read_clips(corpus, "train")[::60])
    graph = export_encoder(student, output_layer, calibration_audio)
    return enable_batching(Encoder(graph, ENCODER_WIDTH, FrontEnd.from_frame_size(FRAME_SAMPLES)))
