"""The live page, the HTTP API, and the HTTP server, which the listening test also uses."""
