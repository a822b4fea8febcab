"""The errors that end a command early."""


class UsageError(Exception):
    """Bad usage or input. The message names the cause, and is all that the user sees."""


class ProtocolError(UsageError):
    """The probe wrote something that the controller cannot read. That is a bug in minrepro, and is said to be one."""


class Stopped(Exception):
    """The time budget ran out or the user interrupted. What was found so far still stands."""


class NoSource(Exception):
    """The user's code cannot be sliced. The message says why, and follows the word "since"."""
