"""Fitted models: inference in NumPy alone, and the model file format."""

BUNDLED_MODEL_NAME = "bundled"
"""Selects the model that ships with the package, wherever a model path is accepted."""
