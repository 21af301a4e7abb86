"""The analysis pipeline, which turns samples into window, change and segment events."""
