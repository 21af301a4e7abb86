"""Labels timestamped recordings from an audio logger, and stores their segments in the history."""
