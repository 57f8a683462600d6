"""One rank of `Workers`. Run as a script: jobs come in on standard input, and results go out on standard output."""

import io
import os
import pickle
import queue
import shutil
import sys
import threading
import traceback
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import NamedTuple


class Failure(NamedTuple):
    """An exception as plain data, which can cross between processes."""

    error: str  # its type and message
    traceback: str
    places: tuple[tuple[str, int], ...] = ()  # each frame's function and line

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        places = tuple((frame.name, frame.lineno or 0) for frame in traceback.extract_tb(error.__traceback__))
        return cls(f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)), places)


def read_jobs(descriptor: int, jobs: "queue.Queue[bytes]", folder: str) -> None:
    """Queue the parent's jobs, and exit when the parent closes the pipe.

    This runs on its own thread, so that the worker ends with its parent even while it waits in a collective.
    """
    with suppress(EOFError, OSError, pickle.UnpicklingError), open(descriptor, "rb") as source:
        while True:
            jobs.put(pickle.load(source))
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def loopback_interface() -> str:
    """Return the loopback interface's name. Without it, gloo listens at an address that other machines can reach."""
    import psutil

    interfaces = psutil.net_if_addrs().items()
    return next(name for name, addresses in interfaces if "127.0.0.1" in (each.address for each in addresses))


def main(rank: int, size: int, backend: str, folder: str) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever C code prints must stay out of the replies
    job_pipe = os.dup(0)
    # Nothing else may touch the pipe. On Windows, loading a DLL would wait for the thread that is reading it.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = loopback_interface()

    import cloudpickle
    import torch
    import torch.distributed as dist

    jobs: queue.Queue[bytes] = queue.Queue()
    threading.Thread(target=read_jobs, args=(job_pipe, jobs, folder), daemon=True).start()
    device = torch.device("cuda", rank) if backend == "nccl" else torch.device("cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    torch.set_num_threads(max(1, torch.get_num_threads() // size))
    store = dist.FileStore(str(Path(folder) / "store"), size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    while True:
        job = jobs.get()
        with redirect_stdout(io.StringIO()) as printed:
            try:
                function, args, kwargs = pickle.loads(job)
                reply = cloudpickle.dumps((True, function(rank, device, *args, **kwargs), printed.getvalue()))
            except Exception as error:  # as a plain tuple, because here the class lives in __main__
                reply = pickle.dumps((False, tuple(Failure.of(error)), printed.getvalue()))
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    sys.path[:] = sys.argv[5:]  # the parent's, so that its modules can be unpickled
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], sys.argv[4])
