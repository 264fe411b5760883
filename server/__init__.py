"""The command line, the HTTP API, text handling and the engine."""
