"""What a script's text shows of how it will treat the hooks. It decides which are left, and never a plan."""

from __future__ import annotations

import os

from .installation import head_of
from .program import Program

_MOST_FILES = 16
_PROFILES = ("/etc/profile", "~/.bash_profile", "~/.profile", "~/.bashrc")
_MAKEFILES = ("GNUmakefile", "makefile", "Makefile")
_DEFAULTS = ("$PYTHONPATH:-", "$PYTHONPATH-", "$PYTHONPATH:=", "$PYTHONPATH=", "-z$PYTHONPATH", "-n$PYTHONPATH")
_OTHER_DEFAULTS = ("PYTHONPATH?=", "setdefault(PYTHONPATH", "PYTHONPATHnotin")
_LOOK_UPS = ("which", "which(", "command-v", "type-p", "type-P")


class Scripts:
    """A command's own text, and the shell files that it names."""

    def __init__(self, program: Program, text: str) -> None:
        text = f"{program.shell_text}\n{text}"
        texts, seen = [text], set[str]()
        waiting = [*_named_in(text), *(_MAKEFILES if program.name == "make" else ())]
        if program.kind == "text" and any(word.startswith(("-l", "--login", "-il", "-i")) for word in program.typed):
            waiting += _PROFILES
        home = program.env.get("HOME", "")
        while waiting and len(seen) < _MOST_FILES:
            path = program.path(waiting.pop(0).replace("${HOME}", home).replace("$HOME", home).replace("~", home))
            if path not in seen and not path.endswith("/activate") and os.path.isfile(path):
                seen.add(path)
                texts.append(head_of(path) or "")
                waiting += _named_in(texts[-1])
        self._words = "\n".join(texts)
        self._bare = self._words.replace("${PYTHONPATH:-}", "$PYTHONPATH").replace("${", "$")
        self._bare = self._bare.translate(dict.fromkeys(map(ord, "\"' ")))

    def defaults_pythonpath(self) -> bool:
        """It has a value for an empty PYTHONPATH, which the hook would displace."""
        return any(idiom in self._bare for idiom in _DEFAULTS + _OTHER_DEFAULTS)

    def extends_pythonpath(self) -> bool:
        """As in /app:$PYTHONPATH, which leaves an empty entry, the current folder, where PYTHONPATH was empty."""
        return "$PYTHONPATH" in self._bare and "$PYTHONPATH:+" not in self._bare and not self.defaults_pythonpath()

    def replaces_pythonpath(self) -> bool:
        return ("PYTHONPATH=" in self._bare and "$PYTHONPATH" not in self._bare) or "unsetPYTHONPATH" in self._bare

    def looks_up(self, name: str) -> bool:
        """It keeps the program's path, as in $(dirname $(which vllm)), and so would get the shim's."""
        return any(f"{start}{look_up}{name}" in self._bare for start in "(`." for look_up in _LOOK_UPS)

    def evades_both_hooks(self, phrases: list[str]) -> bool:
        """An engine that one of these phrases starts will probably meet neither."""
        if any(f"python{version}-{letter}" in self._bare for version in ("", "3") for letter in "IE"):
            return True
        paths = ("/activate", "bin/python", " PATH=", "\nPATH=", *(f"/{phrase}" for phrase in phrases))
        return any(path in self._words for path in paths) and (self.replaces_pythonpath() or self.defaults_pythonpath())


def _named_in(text: str) -> list[str]:
    words = [word.strip("\"';") for word in text.split()]
    return [
        word
        for before, word in zip(["", *words], words, strict=False)
        if before in (".", "source") or word.endswith(".sh")
    ]
