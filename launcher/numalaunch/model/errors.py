"""The launcher's own failures."""

# The exit statuses, which follow those of `env`.
REFUSED = 125
CANNOT_RUN = 126
NOT_FOUND = 127


class LaunchError(Exception):
    """This ends the command with one message that names the value, its source and the remedy."""

    def __init__(self, message: str, status: int = REFUSED) -> None:
        super().__init__(message)
        self.status = status
