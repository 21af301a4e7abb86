"""Rebuilds the bundled model from the corpus and the two teacher models."""
