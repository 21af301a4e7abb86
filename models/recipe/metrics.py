"""The agreement between two score matrices."""

import numpy as np

from streamgenre.arrays import Floats


def compute_mean_correlation(scores: Floats, reference_scores: Floats) -> float:
    """Return the Pearson correlation of two (clips, columns) matrices, averaged over the columns."""
    column_pairs = zip(scores.T, reference_scores.T, strict=True)
    return round(float(np.mean([np.corrcoef(pair)[0, 1] for pair in column_pairs])), 4)
