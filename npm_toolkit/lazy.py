"""Import a package's names on first use, so that a command loads only the libraries that it needs."""

import re
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any


def attach(package: str, file: str) -> tuple[Callable[[str], Any], dict[str, str]]:
    """Return the ``__getattr__`` of a package, and the module of each name that its stub imports.

    The stub is ``__init__.pyi``, which editors and type checkers read too.
    """
    stub = Path(file).with_suffix(".pyi").read_text("utf-8")
    homes = {name: home for home, name in re.findall(r"^from (\S+) import (\w+)", stub, re.MULTILINE)}

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return resolve_name(f"{package}.{name}:" if homes[name] == package else f"{homes[name]}:{name}")

    return find, homes
