"""HTTP Live Streaming (RFC 8216). Segments go through HttpClient, not FFmpeg, so every URL gets the same checks."""
