"""Readers for the supported data set formats."""
