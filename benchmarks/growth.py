"""The scaling of `train` and `evaluate`, from as many rows as the corpus has music clips to ten times as many."""

import numpy as np

from benchmarks.common import BenchmarkContext, print_result
from tests.support import COMMAND

ROW_COUNT = 2649
FEATURE_COUNT = 96
LABEL_COUNT = 14


def main(context: BenchmarkContext) -> None:
    rng = np.random.default_rng(0)
    dataset_path = context.scratch_directory / "rows.arff"
    model_path = context.scratch_directory / "model.sgm"
    label_elements = "".join(f'<label name="l{index}"/>' for index in range(LABEL_COUNT))
    dataset_path.with_suffix(".xml").write_text(f"<labels>{label_elements}</labels>")
    header_lines = [
        "@relation rows",
        *(f"@attribute f{index} numeric" for index in range(FEATURE_COUNT)),
        *(f"@attribute l{index} {{0,1}}" for index in range(LABEL_COUNT)),
        "@data",
    ]
    for row_count in (ROW_COUNT, 10 * ROW_COUNT):
        features = rng.standard_normal((row_count, FEATURE_COUNT))
        targets = features[:, :LABEL_COUNT] + rng.normal(0, 0.7, (row_count, LABEL_COUNT)) > 1.5
        np.savetxt(dataset_path, np.c_[features, targets], "%.4g", ",", header="\n".join(header_lines), comments="")
        for arguments in (["train", "-o", str(model_path)], ["evaluate", "--learner", "br-svm"]):
            cost = context.measure_command([*COMMAND, *arguments, dataset_path, "--jobs", 1])
            print_result(f"{arguments[0]}, {row_count:,} rows", f"{cost.cpu_s:.1f} CPU s, {cost.peak_memory_mb:.0f} MB")
