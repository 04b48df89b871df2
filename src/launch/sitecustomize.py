"""Attaches samerun once the script imports torch. `samerun record` puts this file on PYTHONPATH.

Every Python under the command runs it, so it must work without samerun and without torch.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_FOLDER = os.path.dirname(__file__)


def _mark(name: str, text: str = "") -> bool:
    """Leaves word for `record`, to explain why nothing was recorded. False if it has that word already."""
    try:
        with open(os.path.join(_FOLDER, name), "x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True


def _attach() -> None:
    _mark("imported-torch")
    try:
        importlib.import_module("samerun._launched").attach(os.environ["SAMERUN_RECORD"])
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and str(error.name).startswith("samerun"):
            problem = (
                f"{sys.executable} lacks the samerun package; run `pip install .` in samerun's source with it"
            )
        else:
            problem = f"samerun cannot attach to {sys.executable}: {error}"

        unsaid = [problem]

        # Only a process that trains needs samerun.
        def give_up(*_: object) -> None:
            if unsaid and _mark("problem", unsaid.pop()):
                outcome = "The job goes on unrecorded, and gets no verdict."
                print(f"samerun: warning: {problem}. {outcome}", file=sys.stderr)

        importlib.import_module("torch.optim.optimizer").register_optimizer_step_pre_hook(give_up)


def _attach_to_ray() -> None:
    if importlib.util.find_spec("samerun") is not None:
        importlib.import_module("samerun._ray").patch()


class _Watcher:
    """An import hook that lets the usual finders find a module, and acts once that has loaded."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self.name, self.action, self.searching = name, action, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is None or spec.loader is None:
            return spec
        load = spec.loader.exec_module

        def load_and_attach(module: ModuleType) -> None:
            load(module)
            sys.meta_path.remove(self)
            self.action()

        spec.loader.exec_module = load_and_attach  # type: ignore[method-assign]
        return spec


def _run_the_hidden_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
    this = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


_mark("started-python")
sys.meta_path[:0] = [_Watcher("torch", _attach), _Watcher("ray.train.torch", _attach_to_ray)]
_run_the_hidden_sitecustomize()
