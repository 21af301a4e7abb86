"""Ten-fold cross-validation on yeast, compared with Mulan's results as recorded on a similar machine."""

import csv
import json
from collections.abc import Sequence

from benchmarks.common import BenchmarkContext, CommandCost, print_result
from tests.support import COMMAND, SHARED

DATASET_DIRECTORY = SHARED / "mulan"
LEARNER_GROUPS = (
    ("br-svm", "clr-svm", "homer-svm", "mlknn", "iblr"),
    ("br-tree", "lp-tree", "clr-tree", "homer-tree"),
)
METRIC_NAMES = ("hamming_loss", "average_precision")


def evaluate_learners(
    context: BenchmarkContext, dataset_name: str, learners: Sequence[str]
) -> tuple[CommandCost, list[dict]]:
    """Run `evaluate` on one of Mulan's datasets, and return its cost and each learner's JSON result."""
    options = ["--split", "interleaved", "--jobs", 1, "--format", "json", *(f"--learner={name}" for name in learners)]
    cost = context.measure_command([*COMMAND, "evaluate", DATASET_DIRECTORY / f"{dataset_name}.arff", *options])
    return cost, json.loads(cost.stdout)["results"]


def _read_reference_results() -> dict[str, dict[str, str]]:
    """Return Mulan's results on yeast, keyed by the name of the equivalent learner."""
    with (DATASET_DIRECTORY / "reference.tsv").open() as file:
        return {
            row["classifier"].lower().replace("j48", "tree").replace("smo", "svm").removesuffix("_ml"): row
            for row in csv.DictReader(file, delimiter="\t")
            if row["dataset"] == "yeast"
        }


def main(context: BenchmarkContext) -> None:
    references = _read_reference_results()
    for learners in LEARNER_GROUPS:
        cost, results = evaluate_learners(context, "yeast", learners)
        for result in results:
            reference = references[result["learner"]]
            print_result(
                f"{result['learner']}: Hamming loss, average precision (Mulan's)",
                ", ".join(f"{result['measures'][name]:.3f} ({float(reference[name]):.3f})" for name in METRIC_NAMES),
            )
        reference_cpu_s = sum(float(references[learner]["cpu_s"]) for learner in learners)
        speedup = reference_cpu_s / cost.cpu_s
        print_result(
            f"those {len(learners)}, whole process",
            f"{cost.cpu_s:.1f} CPU s: {speedup:.1f} times as fast as Mulan's {reference_cpu_s:.0f}",
        )
