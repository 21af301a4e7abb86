"""Offline work: reading data sets, fitting and fine-tuning models, and evaluating them."""
