"""Every Python process that the tests start imports this first."""

import gc
import os
import sys

LARGE = ("torch", "torch._dynamo")  # the first optimizer imports the second


def freeze_what_is_loading(*_):
    """Keep the collector from searching torch's objects as they load, and at exit. That is a third of a short run."""
    specs = [getattr(sys.modules.get(name), "__spec__", None) for name in LARGE]
    if any(getattr(spec, "_initializing", False) for spec in specs):
        gc.freeze()
    elif all(specs):
        gc.callbacks.remove(freeze_what_is_loading)  # or torch.compile might trace it


gc.callbacks.append(freeze_what_is_loading)
sys.modules["rfc3987_syntax"] = None  # nbformat needs none of its grammar, which takes three seconds to build
sys.modules.update(dict.fromkeys(os.environ.get("ABSENT_MODULES", "").split()))  # as if they weren't installed
