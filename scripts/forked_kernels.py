"""Start each kernel as a fork of one process that has imported torch. That saves about five seconds a notebook.

Nothing of the course is imported before the fork.
"""

import gc
import multiprocessing
import os
import shutil
import sys
from types import SimpleNamespace
from typing import Any

from jupyter_client import AsyncKernelManager, KernelConnectionInfo, LocalProvisioner

CAN_FORK = sys.platform == "linux" and not shutil.which("nvidia-smi")  # CUDA may refuse to start in a fork
PRELOADED = [__name__, "ipykernel.kernelapp", "torch", "torch._dynamo"]  # the first optimizer imports the last


class ForkingManager(AsyncKernelManager):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        if CAN_FORK:
            self.provisioner = _Provisioner(kernel_spec=self.kernel_spec, parent=self)


class _Provisioner(LocalProvisioner):
    async def launch_kernel(self, cmd: list[str], **options: Any) -> KernelConnectionInfo:
        context: Any = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        arguments = cmd[cmd.index("-f") :]
        fork = context.Process(target=_run_kernel, args=(arguments, options["cwd"], options["env"]))
        fork.start()
        # This is as much of a Popen as the provisioner uses.
        streams = dict.fromkeys(["stdin", "stdout", "stderr"])
        process: Any = SimpleNamespace(poll=lambda: fork.exitcode, wait=fork.join, kill=fork.kill, **streams)
        process.send_signal = lambda number: os.kill(fork.pid, number)
        self.process, self.pid = process, fork.pid
        return self.connection_info


def _run_kernel(arguments: list[str], folder: str, environment: dict[str, str]) -> None:
    from ipykernel.kernelapp import IPKernelApp

    # `compare` and `verify` look through every object, and none of those that were preloaded is the lesson's.
    gc.freeze()
    gc.unfreeze = lambda: None
    os.chdir(folder)
    os.environ.update(environment)
    IPKernelApp.launch_instance([*arguments, "--log-level=CRITICAL"])  # or it prints how to connect to it
