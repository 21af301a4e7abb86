"""Recognizes and learns tracks from fingerprints, with an index that several processes share."""
