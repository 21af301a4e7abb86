"""Audio sources (files, pipes, network streams and devices), all read as mono blocks at the analysis rate."""
