"""What a running command tells whoever watches it."""

from __future__ import annotations

from minrepro.model.report import Size


class Progress:
    """Receives the news of a command. This base class tells no one."""

    def phase(self, name: str) -> None:
        """A stage begins. An empty name means that the user's own script has the terminal."""

    def size(self, size: Size) -> None:
        """The best script so far has this size."""

    def trial(self, summary: str) -> None:
        """A trial has ended. This is called from the threads that run trials."""

    def script(self, source: str) -> None:
        """The result has been verified and written. Its explanation is still to come."""

    def notice(self, text: str) -> None:
        """The user should know this now."""

    def confirm(self, question: str) -> bool:
        return False
