"""Says which code a script has imported, so that a report can tell what has changed."""

import hashlib
import inspect
import json
import os
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from ..support import stack
from ..support.failures import printable
from .models import Model

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_MOST_FILES = 2000
_GIT_SECONDS = 5


def describe(models: list[Model]) -> dict[str, Any]:
    # A lazy module would import more if it were asked for an attribute.
    imported = {
        name: object.__getattribute__(module, "__dict__").get("__file__")
        for name, module in sys.modules.copy().items()
        if issubclass(type(module), ModuleType)
    }
    script = imported.get("__main__")
    numbered = (
        (model.name(path), module)
        for model in models
        for path, module in model.modules()
        if path.rpartition(".")[2].isdigit()
    )
    return {
        "packages": _packages(imported),
        "files": _files({name: file for name, file in imported.items() if file != script}),
        "git_commit": _commit(Path(script).parent if isinstance(script, str) else Path()),
        "modules": _modules(models),
        "classes": {printable(name): type(module).__name__ for name, module in numbered},
    }


def _modules(models: list[Model]) -> list[dict[str, Any]]:
    """Modules of one class with the same settings share an entry."""
    kinds: dict[str, dict[str, Any]] = {}
    for name, module in ((model.name(path), module) for model in models for path, module in model.modules()):
        forward = inspect.getattr_static(type(module), "forward", None)
        code = getattr(inspect.unwrap(forward), "__code__", None) if type(forward) is FunctionType else None
        config = vars(module).get("config")
        held = config if type(config) is dict else getattr(config, "__dict__", {})
        kind = {
            "class": type(module).__name__,
            "forward": code and printable(f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}"),
            "settings": dict(_numbers(vars(module))) | dict(_numbers(held, "config.")),
        }
        kinds.setdefault(json.dumps(kind), kind | {"paths": []})["paths"].append(printable(name))
    return list(kinds.values())


def _numbers(held: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in held.items():
        if type(key) is str and key.isidentifier() and not key.startswith("_"):
            if type(value) in (bool, int, float) and abs(value) < 2**63:
                yield prefix + key, value
            elif type(value) is dict and prefix.count(".") == 1:
                yield from _numbers(value, f"{prefix}{key}.")


def is_of_project(file: str) -> bool:
    """Whether it is neither Python's nor an installed distribution's."""
    is_installed = "site-packages" in file or "dist-packages" in file or file.startswith(_STANDARD_LIBRARY)
    return not is_installed and not file.startswith(("<", stack.OWN_FOLDER))


def digest(source: Path) -> str | None:
    try:
        return hashlib.sha256(source.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:16]
    except OSError:
        return None


def _packages(imported: Iterable[str]) -> dict[str, str]:
    """The environment has torch's version, and the header samerun's."""
    providers = metadata.packages_distributions()
    names = {name for module in imported for name in providers.get(module, ()) if name} - {"torch", "samerun"}
    found = (own for name in names for own in list(metadata.distributions(name=name))[:1])
    return {own.name: own.version for own in found if own.version}


def _files(imported: dict[str, object]) -> dict[str, str]:
    """They are named as they are imported, which is the same in any checkout."""
    own = {
        name.replace(".", "/") + ("/__init__.py" if file.endswith("__init__.py") else ".py"): Path(file)
        for name, file in imported.items()
        if isinstance(file, str) and file.endswith(".py") and is_of_project(file) and name != "sitecustomize"
    }
    hashed = ((name, digest(own[name])) for name in sorted(own)[:_MOST_FILES])
    return {printable(name): found for name, found in hashed if found}


def _commit(folder: Path) -> str | None:
    if not any((each / ".git").exists() for each in (folder.absolute(), *folder.absolute().parents)):
        return None
    try:
        words = ["git", "rev-parse", "--verify", "HEAD"]
        done = subprocess.run(
            words, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_GIT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() or None
