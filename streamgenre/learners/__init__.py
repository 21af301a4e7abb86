"""The multi-label methods of both papers, as scikit-learn estimators.

`fit` takes a (rows, labels) matrix of 1, 0 and UNKNOWN. `predict_proba` returns one (rows, labels) matrix.
"""

from streamgenre.learners.base import UNKNOWN, Learner
from streamgenre.learners.ensemble import Ensemble, LabelSubstitution
from streamgenre.learners.hierarchy import CrossSourceVote, GenreHierarchy, Guest
from streamgenre.learners.homer import HOMER
from streamgenre.learners.neighbours import IBLR, MLkNN
from streamgenre.learners.transformations import BinaryRelevance, CalibratedLabelRanking, LabelPowerset, RAkEL

__all__ = [
    "BinaryRelevance",
    "CalibratedLabelRanking",
    "CrossSourceVote",
    "Ensemble",
    "GenreHierarchy",
    "Guest",
    "HOMER",
    "IBLR",
    "LabelPowerset",
    "LabelSubstitution",
    "Learner",
    "MLkNN",
    "RAkEL",
    "UNKNOWN",
]
