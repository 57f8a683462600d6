"""What the recorder writes into a detailed log. The checker's tests cover the sampled one."""

import threading

import torch
from torch import nn

from accumlab.trace.log import LoopLog, Step
from accumlab.trace.probes import Probe
from accumlab.trace.recorder import Recorder


def story(log):
    return [(type(event).__name__, total and total.values) for event in log.since(0) for total in event.totals.values()]


def test_each_thing_that_happens_to_a_grad_is_logged_with_what_it_left():
    w, log = nn.Parameter(torch.ones(1)), LoopLog(is_detailed=True)
    w.grad = torch.ones(1)
    with Recorder(log).recording():
        optimizer = torch.optim.SGD([w], 0.5)
        (3 * w).backward()
        w.backward(torch.tensor([4.0]))
        w.grad.data.neg_()
        nn.utils.clip_grad_value_([w], 2)
        optimizer.step()
        optimizer.zero_grad()
        w.grad = torch.tensor([5.0])
    assert story(log) == [
        ("Inherited", (1,)),
        ("Backward", (4,)),
        ("Backward", (8,)),
        ("Rescale", (-8,)),
        ("Clip", (-2,)),
        ("Step", (-2,)),
        ("Clear", None),
        ("Edit", (5,)),
    ]
    (step,) = log.events(Step)
    assert [call.number for call in step.calls] == [1, 2] and w.item() == 2


def test_another_threads_training_is_left_out_and_stops_nothing():
    w, other = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    with Recorder(log := LoopLog(is_detailed=True)).recording():
        thread = threading.Thread(target=(2 * other).backward)
        thread.start()
        thread.join()
        (3 * w).backward()
    assert story(log) == [("Backward", (3,))] and not log.stop and other.grad == 2


def test_a_probe_that_raises_stops_the_recording_and_not_the_loop_and_is_still_closed():
    class Broken(Probe):
        is_closed = False

        def backward_begins(self, run, call):
            assert call.number < 2

        def close(self):
            self.is_closed = True

    w, recorder = torch.ones(1, requires_grad=True), Recorder(log := LoopLog(is_detailed=True))
    with recorder.recording(probe := Broken(log, recorder.tracker)):
        for _ in range(3):
            (2 * w).backward()
    assert story(log) == [("Backward", (2,))] and w.grad == 6 and probe.is_closed
    assert log.failed and log.stop.backward_calls == 1 and log.backward_calls == 3
