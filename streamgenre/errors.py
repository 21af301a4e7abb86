"""Exceptions for expected failures. Each message is one line that names the cause."""


class StreamgenreError(Exception):
    """The base class of the errors that a user can correct."""


class SourceError(StreamgenreError):
    """A file, stream or device could not be opened, read or decoded."""


class TruncatedError(SourceError):
    """A file contains less audio than its header declares. Raised after the available audio has been delivered."""


class ModelError(StreamgenreError):
    """A model file is missing, is corrupt or has a newer format version."""


class DataError(StreamgenreError, ValueError):
    """A data set cannot be read, or is insufficient for the requested operation."""


class ConfigError(StreamgenreError, ValueError):
    """A setting is unknown, out of range or unsafe."""
