"""Decodes bytes to mono blocks: probing, framing, containers and metadata."""
