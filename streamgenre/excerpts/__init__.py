"""Stores an audio excerpt and the feature vector of each segment, for playback and fine-tuning."""
