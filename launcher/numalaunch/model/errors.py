"""The launcher's own failures."""

REFUSED, CANNOT_RUN, NOT_FOUND = 125, 126, 127


class LaunchError(Exception):
    """Ends the command with one message that names the value, its source and the remedy."""

    def __init__(self, message: str, status: int = REFUSED) -> None:
        super().__init__(message)
        self.status = status
