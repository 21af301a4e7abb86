"""The SQLite history of segments, outages and events: its schema, writers, queries and repair."""
