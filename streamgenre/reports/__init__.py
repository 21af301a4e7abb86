"""Airtime and quota reports: aggregation of the history, and rendering."""
