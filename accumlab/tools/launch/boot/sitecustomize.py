"""Python imports this as it starts, in every process of a launched program, because this folder leads PYTHONPATH."""

import importlib.machinery
import importlib.util
import json
import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.normpath(os.path.join(_FOLDER, "..", "..", ".."))


def _run_the_one_that_this_hides() -> None:
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


def _start() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 (the program may use another environment's Python)
        if importlib.util.find_spec("torch"):
            raise RuntimeError(f"{sys.executable} is too old; run the program with Python 3.11 or later")
        return
    # By its path, because that environment may have no accumlab, or an older one.
    spec = importlib.util.spec_from_file_location("accumlab", os.path.join(_PACKAGE, "__init__.py"))
    assert spec and spec.loader
    sys.modules["accumlab"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["accumlab"])
    importlib.import_module("accumlab.tools.launch.child").start(**json.loads(os.environ["ACCUMLAB_LAUNCH"]))


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    try:
        if "ACCUMLAB_LAUNCH" in os.environ:
            _start()
    except Exception as error:  # Python would go on, with the user's files unprotected
        print(f"accumlab: can't start: {error!r}", file=sys.stderr, flush=True)
        os._exit(2)
    _run_the_one_that_this_hides()
