"""Builds learners from the names that `--learner` accepts."""

from collections.abc import Sequence
from dataclasses import dataclass

from sklearn.ensemble import ExtraTreesClassifier
from sklearn.svm import LinearSVC

from streamgenre import learners
from streamgenre.errors import ConfigError
from streamgenre.genres import Taxonomy, get_lineage
from streamgenre.learners import Learner
from streamgenre.learners.single_label import BASE_CLASSIFIERS
from streamgenre.model.meta_predictors import ENSEMBLE_RULES, SET_RULES

_METHODS = {
    "br": learners.BinaryRelevance,
    "lp": learners.LabelPowerset,
    "rakel": learners.RAkEL,
    "clr": learners.CalibratedLabelRanking,
    "homer": learners.HOMER,
}
SINGLE_LEARNERS = (*(f"{method}-{base}" for method in _METHODS for base in BASE_CLASSIFIERS), "mlknn", "iblr")
THESIS_CLASSIFIERS = (*(f"{method}-{base}" for method in _METHODS for base in ("tree", "svm")), "mlknn", "iblr")
THESIS_MEMBERS = ("clr-svm", "iblr", "mlknn", "rakel-tree", "homer-svm")
THESIS_ENSEMBLES = (*(f"eml-{rule}" for rule in ENSEMBLE_RULES), *(f"hls-{rule}" for rule in SET_RULES))
DBIS_RUNS = tuple(f"dbis-{run}" for run in range(1, 6))
_VOTE_SETTINGS = {"dbis-4": (1, 0.5), "dbis-5": (2, 0.6)}
"""The weight of the target data set, and the fraction of the ballots that a genre needs."""
DEFAULT_LEARNER = "ensemble"
DEFAULT_MEMBERS = ("br-logistic", "clr-svm", "mlknn")
LEARNER_NAMES = (DEFAULT_LEARNER, *SINGLE_LEARNERS, *THESIS_ENSEMBLES, *DBIS_RUNS)


@dataclass(frozen=True)
class EnsembleOptions:
    """The settings of ensembles. The defaults are the thesis's (5.3.4)."""

    members: tuple[str, ...] = ()
    top_k: int = 3
    select_n: int = 3
    select_k: int = 2
    depth: int = 1


def validate_learner_names(names: Sequence[str], ensemble_options: EnsembleOptions) -> None:
    for name in (*names, *ensemble_options.members):
        if name not in LEARNER_NAMES:
            raise ConfigError(
                f"unknown learner {name!r}; the learners are {DEFAULT_LEARNER}, mlknn, iblr,"
                f" {{{','.join(_METHODS)}}}-{{{','.join(BASE_CLASSIFIERS)}}}, eml-{{{','.join(ENSEMBLE_RULES)}}},"
                f" hls-{{{','.join(SET_RULES)}}} and dbis-1 to dbis-5"
            )
    if invalid_members := set(ensemble_options.members) - set(SINGLE_LEARNERS):
        raise ConfigError(f"{min(invalid_members)} cannot be a member of an ensemble")


def get_ancestor_columns(labels: Sequence[str], taxonomy: Taxonomy, depth: int) -> list[int]:
    """Return the column of each label's ancestor at `depth`, where 1 is the top level. Only `labels` count."""
    columns = {label: column for column, label in enumerate(labels)}
    lineages = [[columns[name] for name in get_lineage(label, taxonomy) if name in columns] for label in labels]
    return [lineage[min(depth, len(lineage)) - 1] for lineage in lineages]


def _build_single_learner(name: str) -> Learner:
    if name in ("mlknn", "iblr"):
        return learners.MLkNN() if name == "mlknn" else learners.IBLR()
    method, base = name.split("-", 1)
    return _METHODS[method](base)


def _build_hierarchy(name: str, root_columns: list[int]) -> learners.GenreHierarchy:
    is_early_run = name in ("dbis-1", "dbis-2")
    svm = LinearSVC(
        C=1 if is_early_run else 10, class_weight=None if name == "dbis-1" else "balanced", dual=False, tol=1e-3
    )
    subgenre_classifier = ExtraTreesClassifier(50, class_weight="balanced", random_state=0) if is_early_run else svm
    return learners.GenreHierarchy(
        learners.BinaryRelevance(svm), learners.BinaryRelevance(subgenre_classifier), root_columns
    )


def build_learner(
    name: str,
    labels: Sequence[str],
    taxonomy: Taxonomy,
    ensemble_options: EnsembleOptions,
    auxiliary_data: Sequence[learners.Guest] = (),
    cache_directory: str | None = None,
) -> Learner:
    """Return an unfitted learner. `taxonomy` contains only `labels`."""
    if name in SINGLE_LEARNERS:
        return _build_single_learner(name)
    if name in DBIS_RUNS:
        hierarchy = _build_hierarchy(name, get_ancestor_columns(labels, taxonomy, 1))
        if name in _VOTE_SETTINGS and not auxiliary_data:
            raise ConfigError(f"{name} votes across data sets; add an auxiliary one with --guest DATASET")
        return (
            learners.CrossSourceVote(hierarchy, auxiliary_data, *_VOTE_SETTINGS[name])
            if name in _VOTE_SETTINGS
            else hierarchy
        )
    members = [
        _build_single_learner(member)
        for member in ensemble_options.members or (DEFAULT_MEMBERS if name == DEFAULT_LEARNER else THESIS_MEMBERS)
    ]
    if name == DEFAULT_LEARNER:
        return learners.Ensemble(members, "mean", most_labels=len(labels), memory=cache_directory)
    family, rule = name.split("-")
    k = ensemble_options.select_k if rule == "select" else ensemble_options.top_k
    ensemble = learners.Ensemble(members, rule, k, ensemble_options.select_n, memory=cache_directory)
    if family == "hls":
        return learners.LabelSubstitution(ensemble, get_ancestor_columns(labels, taxonomy, ensemble_options.depth))
    return ensemble
