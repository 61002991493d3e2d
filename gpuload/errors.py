"""The library's own error and warning types. Code tells them apart by type, never by text."""


class ReadError(OSError):
    """Stored data is damaged, or has vanished since it was opened. The message names the file."""


class AccessDenied(ReadError):
    """A server answered HTTP 403. A bucket that forbids listing does so for absent files too."""


class RouteError(RuntimeError):
    """A route that was asked for by name cannot run. The message says what is missing."""


class MissingLibrary(RouteError):
    """A library that a GPU route needs is absent, broken or of the wrong version."""

    def __init__(self, problem: str, remedy: str) -> None:
        self.problem, self.remedy = problem, remedy

    def __str__(self) -> str:
        return f"{self.problem}: {self.remedy}"


class FallbackWarning(UserWarning):
    """The work goes on in a slower way than it should. Results are the same."""


class StallWarning(UserWarning):
    """The loop has waited long for a batch. The message says what holds it up."""
