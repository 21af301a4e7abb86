"""HTTP for stations: the client, its transport, remote files and ICY metadata."""
