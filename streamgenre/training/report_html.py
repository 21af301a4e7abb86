"""The results of `evaluate` as one self-contained HTML page."""

import base64
import io
from collections.abc import Mapping, Sequence

import jinja2
from matplotlib.figure import Figure

from streamgenre.training.metrics import LOWER_IS_BETTER
from streamgenre.training.report import (
    RANKING_METRIC,
    Evaluation,
    build_prediction_table,
    format_metric_name,
    group_results,
)
from streamgenre.training.results import EvaluationResult

_PLOTTED_METRICS = ("average_precision", "hamming_loss", "ranking_loss", "one_error")
_MARKERS = "os^vD<>pP*hX"


def _format_direction(metric: str) -> str:
    return "lower is better" if metric in LOWER_IS_BETTER else "higher is better"


def _render_sweep_chart(parameter: str, learners: Mapping[str, Sequence[EvaluationResult]]) -> str:
    """Draw a panel for each metric, with a line for each learner, and return it as a data URL."""
    figure = Figure(figsize=(9, 7), layout="constrained")
    swept_learners = {learner: runs for learner, runs in learners.items() if len(runs) > 1}
    for axes, metric in zip(figure.subplots(2, 2).flat, _PLOTTED_METRICS, strict=True):
        for index, (learner, runs) in enumerate(swept_learners.items()):
            values = [run.metrics[metric] for run in runs]
            marker = _MARKERS[index % len(_MARKERS)]
            axes.plot([str(run.settings[parameter]) for run in runs], values, marker=marker, label=learner)
        axes.set(
            xlabel=format_metric_name(parameter), ylabel=f"{format_metric_name(metric)} ({_format_direction(metric)})"
        )
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=6)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def render_evaluation_html(evaluation: Evaluation) -> str:
    charts = {
        f"Effect of {format_metric_name(parameter)}{conditions}": _render_sweep_chart(parameter, learners)
        for parameter in evaluation.swept_parameters
        for conditions, learners in group_results(evaluation.results, parameter).items()
    }
    environment = jinja2.Environment(loader=jinja2.PackageLoader("streamgenre.training", "."), autoescape=True)
    environment.filters |= {"metric_name": format_metric_name, "metric_direction": _format_direction}
    return environment.get_template("report.html").render(
        evaluation=evaluation,
        ranking_metric=RANKING_METRIC,
        charts=charts,
        prediction_table=build_prediction_table(evaluation.results) if len(evaluation.results) == 1 else None,
    )
