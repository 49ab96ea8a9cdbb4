"""A command as one value: its program, how surely that is what will run, and the files around it."""

from collections.abc import Mapping
from typing import NamedTuple

from .installation import Installation
from .program import Program
from .scripts import Scripts


class Command(NamedTuple):
    """All that is known of a command. Its scripts and its installation are read when first asked for, and only once."""

    program: Program
    scripts: Scripts
    installation: Installation

    @classmethod
    def of(cls, program: Program, *, live: bool, mounts: Mapping[str, str] | None = None) -> "Command":
        """Return the command of a program. `live` and `mounts` are as for an Installation."""
        return cls(program, Scripts(program), Installation(program, live, mounts))

    def with_defaults(self, variables: Mapping[str, str]) -> "Command":
        """Return the command with these variables, where its environment does not set them."""
        return self._replace(program=self.program._replace(env={**variables, **self.program.env}))

    def with_env_files(self, paths: tuple[str, ...]) -> "Command":
        """Return the command with further files from which its program takes variables."""
        program = self.program
        return self._replace(scripts=Scripts(program._replace(env_files=program.env_files + paths))) if paths else self
