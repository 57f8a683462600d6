from dataclasses import replace

import pytest
import torch
from torch import nn

import accumlab
from accumlab import course
from accumlab.course import playground_runs
from accumlab.course.playgrounds import _bundled_tasks
from accumlab.experiments import tasks

CPU = torch.device("cpu")
TASKS = _bundled_tasks()


def tiny(name="mine"):
    """Five samples, so that training has to go round them again."""
    samples = [(torch.tensor([float(i)]), torch.tensor(i % 2)) for i in range(5)]
    return accumlab.Task(nn.Linear(1, 2), samples, tasks.class_loss, tasks.label_count, name=name)


def error(task, scheme, sizes=(4, 4)):
    return playground_runs.first_window(TASKS[task], scheme, sizes, CPU).row.error


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [((16, 4, 0), (4,) * 4), ((16, 4, 0.5), (6, 2, 6, 2)), ((8, 3, 0.9), (5, 1, 2)), ((8, 64, 0.9), (8,))],
)
def test_split(settings, sizes):
    assert playground_runs.ragged_sizes(*settings) == sizes


def test_ragged_micro_batches_get_their_true_weights():
    window = playground_runs.first_window(TASKS["digits"], "divide_by_n", (6, 2), CPU)
    assert window.shares == (0.75, 0.25) and window.row.weights == pytest.approx((0.5, 0.5), abs=1e-4)
    assert window.row.seconds > 0 and window.trace.peak_bytes > 0


def test_what_the_notebook_says_to_try():
    assert error("digits", "divide_by_n") < 1e-4 < 0.01 < error("Hamlet", "divide_by_n")
    assert error("digits, BatchNorm", "exact_batchnorm") < 1e-4 < 0.1 < error("digits, BatchNorm", "accumulate")
    assert error("nuclei, batch Dice", "gradient_cache") < 1e-4 < 1e-3 < error("nuclei, batch Dice", "accumulate")
    running = playground_runs.first_window(TASKS["digits"], "running_total", (2,) * 4, CPU)
    assert running.row.weights == pytest.approx((1, 0.75, 0.5, 0.25), abs=1e-3)
    summed, each = (
        playground_runs.first_window(TASKS["nuclei"], s, (2,) * 8, CPU) for s in ("sum_then_backward", "accumulate")
    )
    assert summed.row.error < 1e-4 and summed.trace.peak_bytes > 2 * each.trace.peak_bytes


def test_training_follows_the_big_batch_if_the_scheme_is_right_or_adam_hides_the_fault():
    def gap(scheme, optimizer):
        big, own = (
            playground_runs.training(TASKS["digits"], s, (4,) * 4, optimizer, CPU) for s in ("big_batch", scheme)
        )
        assert len(own) == playground_runs.STEPS + 1 and big[-1] < big[0]
        return max(abs(a - b) for a, b in zip(big, own, strict=True))

    assert gap("accumulate", "SGD, lr=0.5") < 1e-3
    assert gap("undivided", "Adam, lr=0.01") < 0.02 < 0.2 < gap("undivided", "SGD, lr=0.5")


def test_a_learners_scheme_and_task_are_chosen_and_left_unchanged_and_the_source_stays_text():
    def doubled(model, loss_fn, window, count):  # <b>bold</b>
        accumlab.accumulate(model, lambda *given: 2 * loss_fn(*given), window, count)

    task = tiny()
    before = task.model.weight.clone()
    playground = course.playground(doubled, task, device="cpu")
    assert [playground.controls[name].value for name in ("task", "first", "second")] == [
        "mine",
        "doubled",
        "accumulate",
    ]
    assert "doubled has an error of 1," in playground.alt and "# &lt;b&gt;bold" in playground.source.value
    playground.controls["second"].value = "last_only"
    assert playground.error is None and "def last_only" in playground.source.value
    assert torch.equal(task.model.weight, before) and task.model.weight.grad is None and task.model.training


def test_a_teacher_outside_the_tasks_model_is_left_unchanged():
    teacher = nn.Linear(1, 2)
    task = replace(tiny(), loss_fn=lambda model, batch: (model(batch[0]) - teacher(batch[0])).square().mean())
    assert course.playground(task, device="cpu").error is None
    assert teacher.weight.grad is None


def test_a_scheme_that_cannot_run_says_why_and_the_other_is_still_drawn():
    def broken(model, loss_fn, window, count):
        raise KeyError("no such thing")

    playground = course.playground(broken, tiny(), device="cpu")
    assert "broken can't run here (KeyError: 'no such thing')" in playground.alt and "accumulate has" in playground.alt
    playground.controls["second"].value = "gradient_cache"
    assert "needs a task with encode and joint_loss" in playground.error


@pytest.mark.parametrize("wrong", [nn.Linear(1, 1), "digits"])
def test_only_schemes_and_tasks_can_be_added(wrong):
    with pytest.raises(TypeError, match="pass an accumlab.Task, or a scheme"):
        course.playground(wrong)


def test_schemes_and_tasks_that_share_a_name_are_all_offered():
    own = [lambda *args: accumlab.accumulate(*args), lambda *args: accumlab.accumulate(*args)]
    panel = course.playground(*own, tasks.digits(width=4), tasks.digits(width=8), device="cpu")
    assert [panel.schemes[name] for name in ("<lambda>", "<lambda> (2)")] == own
    assert {"digits", "digits (2)"} <= set(panel.tasks)
