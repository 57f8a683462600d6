import os
import subprocess
import sys
import time

import psutil
import pytest
import torch
from jupyter_client.manager import start_new_kernel

from accumlab.experiments import Workers


def gone(pids, patience=0):
    def alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + patience
    while any(map(alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.1)
    return len(pids) == 2 and not any(map(alive, pids))


def test_results_printing_loopback_failure_and_restart(capsys):
    with Workers(2, "cpu") as workers:
        assert workers.run(lambda rank, device, add: print("hi", rank) or rank + add, 10) == [10, 11]
        assert sorted(capsys.readouterr().out.splitlines()) == ["hi 0", "hi 1"]
        pids = workers.pids
        assert {c.laddr.ip for pid in pids for c in psutil.Process(pid).net_connections()} <= {"127.0.0.1", "::1"}
        with pytest.raises(RuntimeError, match="(?s)rank 1 failed.*ZeroDivisionError"):
            workers.run(lambda rank, device: 1 / 0 if rank else torch.distributed.barrier())
        assert gone(pids)
        with pytest.raises(RuntimeError, match="rank 0 failed: the process ended"):
            workers.run(lambda rank, device: rank or os._exit(1))
        workers.run(lambda rank, device: None)
        with pytest.raises(TimeoutError, match="rank 0 did not finish"):
            workers.run(lambda rank, device: rank or torch.distributed.barrier(), timeout=1)


@pytest.mark.slow
def test_the_time_limit_counts_work_and_not_the_time_that_other_programs_take():
    def with_a_fifth_of_a_core(rank, device, seconds):
        start = time.process_time()
        while (before := time.process_time()) < start + seconds:
            while time.process_time() < before + 0.01:
                pass
            time.sleep(0.04)
        return rank

    with Workers(2, "cpu") as workers:
        workers.run(lambda rank, device: None)
        assert workers.run(with_a_fifth_of_a_core, 0.5, timeout=1.5) == [0, 1]
        with pytest.raises(TimeoutError):
            workers.run(with_a_fifth_of_a_core, 100, timeout=0.2)


@pytest.mark.slow
def test_workers_end_when_their_parent_is_killed():
    script = (
        "from accumlab.experiments import Workers\nimport time\nw = Workers(2, 'cpu')\nw.run(lambda *_: 0)\n"
        "print(*w.pids, flush=True)\nw.run(lambda *_: time.sleep(100))"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        pids = list(map(int, parent.stdout.readline().split()))
        parent.kill()
    assert gone(pids, patience=20)


@pytest.mark.slow
@pytest.mark.parametrize("cell", ["w.run(lambda *_: time.sleep(100))", "time.sleep(100)"])
def test_no_worker_outlives_an_interrupted_cell(cell):
    manager, client = start_new_kernel()
    try:
        start = "import time\nfrom accumlab.experiments import Workers\nw = Workers(2, 'cpu')\nw.run(lambda *_: 0)"
        reply = client.execute(start, user_expressions={"pids": "w.pids"}, reply=True, timeout=120)
        pids = eval(reply["content"]["user_expressions"]["pids"]["data"]["text/plain"])
        client.execute(f"print('started', flush=True)\n{cell}")
        while client.get_iopub_msg(timeout=60)["content"].get("text", "").strip() != "started":
            pass
        time.sleep(1)
        manager.interrupt_kernel()
        assert client.get_shell_msg(timeout=30)["content"]["ename"] == "KeyboardInterrupt"
        assert gone(pids)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
