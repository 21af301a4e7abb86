"""Rebuild and evaluate the bundled model. If it is interrupted, the same command resumes."""

import argparse
from pathlib import Path

from recipe import report
from recipe.assembly import assemble_model
from recipe.boundary_report import print_segmentation_metrics
from recipe.encoder.build import build_encoder
from recipe.networks import build_features
from recipe.teachers import TeacherPaths, load_teachers
from streamgenre.model.serialization import load_model, save_model

BUNDLED_MODEL_PATH = Path(__file__).parents[2] / "streamgenre/bundled.sgm"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m recipe", description=__doc__)
    parser.add_argument("corpus", type=Path, help="the corpus directory, which contains clips.tsv and songs.tsv")
    parser.add_argument("musicnn", type=Path, help="the directory of musicnn-msd.onnx and musicnn-msd.txt")
    parser.add_argument("yamnet", type=Path, help="the directory of yamnet.tflite and labels.txt")
    parser.add_argument("fcn", type=Path, help="the FCN's weights for the Million Song Dataset's tags")
    parser.add_argument("work", type=Path, help="a directory for excerpts and checkpoints, about 12 GB")
    parser.add_argument("-o", "--output", type=Path, default=BUNDLED_MODEL_PATH, help="default: the bundled model")
    parser.add_argument("--encoder", metavar="MODEL", help="reuse the encoder's trunk from MODEL, such as `bundled`")
    parser.add_argument("--encoder-steps", type=int, default=16000, help="training steps (default: %(default)s)")
    parser.add_argument("--tagger-steps", type=int, default=1500, help="training steps (default: %(default)s)")
    parser.add_argument("--jobs", type=int, default=2, help="worker processes (default: %(default)s)")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    corpus, work_directory, job_count = arguments.corpus, arguments.work, arguments.jobs
    teacher_paths = TeacherPaths(arguments.musicnn, arguments.yamnet, arguments.fcn)
    tag_names = load_teachers(teacher_paths).musicnn.labels

    if arguments.encoder:
        encoder = load_model(arguments.encoder).features.encoder
        assert encoder is not None, f"the model {arguments.encoder} has no encoder"
    else:
        encoder = build_encoder(corpus, teacher_paths, work_directory, arguments.encoder_steps, job_count)
    features, examples = build_features(
        encoder, corpus, teacher_paths, work_directory, arguments.tagger_steps, job_count
    )
    save_model(assemble_model(features, examples, tag_names, corpus, work_directory, job_count), arguments.output)
    print("wrote", arguments.output, flush=True)

    report.print_genre_metrics(arguments.output, corpus, work_directory)
    report.print_robustness_metrics(arguments.output, corpus, work_directory)
    print_segmentation_metrics(arguments.output, corpus, work_directory)


if __name__ == "__main__":
    main()
