"""Ten-fold cross-validation of each of the thesis's classifiers on CAL500's 174 labels."""

from benchmarks.common import BenchmarkContext, print_result
from benchmarks.mulan import evaluate_learners
from streamgenre.training.registry import THESIS_CLASSIFIERS


def main(context: BenchmarkContext) -> None:
    for learner in THESIS_CLASSIFIERS:
        cost, (result,) = evaluate_learners(context, "cal500", [learner])
        precision = result["measures"]["average_precision"]
        print_result(
            learner, f"{cost.cpu_s:.0f} CPU s, {cost.peak_memory_mb:.0f} MB, average precision {precision:.3f}"
        )
