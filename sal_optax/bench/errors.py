"""Errors that the command prints without a traceback."""


class UsageError(Exception):
    """The options are invalid or contradictory. The message names the option."""


class DataError(Exception):
    """An input file is missing, corrupt or unsupported. The message names the file."""
