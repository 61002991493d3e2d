"""The library's own error and warning types."""


class ReadError(OSError):
    """Stored data is damaged, or has vanished since it was opened. The message names the file."""


class RouteError(RuntimeError):
    """A route that was asked for by name cannot run. The message says what is missing."""


class FallbackWarning(UserWarning):
    """The work goes on in a slower way than it should. Results are the same."""


class StallWarning(UserWarning):
    """The loop has waited long for a batch. The message says what holds it up."""
