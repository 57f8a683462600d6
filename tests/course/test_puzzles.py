"""Each puzzle's symptom really occurs, and the grader tells a repair from a change that only hides the symptom."""

import pytest
import torch
from torch.nn.utils import parameters_to_vector

import accumlab
from accumlab import course
from accumlab.course.exercises.puzzles import PUZZLES
from accumlab.experiments.gradients import gradient_error
from accumlab.experiments.tasks import class_loss
from tests.course.answers import LESSONS, define, grade_source

WITHOUT_A_FAULT = {5, 10}
each_puzzle = pytest.mark.parametrize("number", PUZZLES)


def loop(number):
    """Return the puzzle's loop as the learner finds it."""
    return define(f"puzzle-{number}", LESSONS[f"puzzle-{number}"].starter)


def trained(number, train, change_loader=list):
    model, optimizer, loader = PUZZLES[number].setup()
    train(model, optimizer, change_loader(loader))
    return model


def weights(model):
    return parameters_to_vector(model.parameters()).detach()


def after_each_step(number, train, measure):
    model, optimizer, loader = PUZZLES[number].setup()
    found = []
    optimizer.register_step_post_hook(lambda *_: found.append(measure(model)))
    train(model, optimizer, loader)
    return found


def first_losses(number):
    puzzle = PUZZLES[number]
    return loop(number)(*puzzle.setup())[0], puzzle.train_big_batch(*puzzle.setup())[0]


def test_1_the_loss_falls_much_more_slowly():
    model, _, loader = PUZZLES[1].setup()
    everything = [torch.cat(parts) for parts in zip(*loader, strict=True)]
    before = class_loss(model, everything)
    own, big = (before - class_loss(trained(1, train), everything) for train in (loop(1), PUZZLES[1].train_big_batch))
    assert 0 < own < big / 2


@pytest.mark.parametrize("number", [2, 7])
def test_2_and_7_raise_at_the_second_micro_batch(number):
    trained(number, loop(number), lambda loader: loader[:1])
    with pytest.raises(RuntimeError, match="Trying to backward through the graph a second time.*retain_graph=True"):
        trained(number, loop(number), lambda loader: loader[:2])


def test_3_memory_grows_at_every_step_until_it_runs_out():
    PUZZLES[3].setup()  # the first call reads the whole data set, which would count towards the peak
    with accumlab.track_memory() as trace:
        used = after_each_step(3, loop(3), lambda _: trace.live_bytes)
    assert all(later > earlier + 100_000 for earlier, later in zip(used, used[1:], strict=False))
    solution = define("puzzle-3", LESSONS["puzzle-3"].solution)
    with accumlab.track_memory(limit=2 * trace.peak_bytes):
        trained(3, solution, lambda loader: loader * 5)
        with pytest.raises(torch.OutOfMemoryError):
            trained(3, loop(3), lambda loader: loader * 5)


def test_4_the_last_40_labels_make_no_difference():
    def relabel(loader):
        assert [len(labels) for _, labels in loader] == [16] * 10 + [8]
        return loader[:-3] + [(images, (labels + 1) % 10) for images, labels in loader[-3:]]

    for train, is_same in ((loop(4), True), (PUZZLES[4].train_big_batch, False)):
        assert torch.equal(weights(trained(4, train)), weights(trained(4, train, relabel))) == is_same


def test_5_the_norm_climbs_to_four_times_the_big_batchs_and_drops():
    norms = torch.tensor(loop(5)(*PUZZLES[5].setup())).view(3, 4)
    big = after_each_step(5, PUZZLES[5].train_big_batch, lambda model: model.head.weight.grad.norm().item())
    assert (norms.diff(dim=1) > 0).all() and (norms[1:, 0] < norms[:-1, -1]).all()
    assert norms[:, -1].tolist() == pytest.approx([4 * norm for norm in big])


def test_6_the_first_loss_is_off_by_a_little_that_is_far_more_than_rounding():
    own, big = first_losses(6)
    assert 1e-5 < abs(own - big) < 0.1


def test_8_the_learning_rate_ends_at_three_quarters():
    for train, share in ((loop(8), 0.75), (PUZZLES[8].train_big_batch, 0)):
        model, optimizer, loader = PUZZLES[8].setup()
        train(model, optimizer, loader)
        assert optimizer.param_groups[0]["lr"] == pytest.approx(share * optimizer.defaults["lr"])


def test_9_the_weights_agree_after_the_first_step_only():
    own, big = (after_each_step(9, train, weights) for train in (loop(9), PUZZLES[9].train_big_batch))
    first, *later = map(gradient_error, own, big)
    assert first < 1e-12 and len(later) == 2 and min(later) > 1e-4


def test_10_the_checkpoints_differ_by_rounding_alone():
    big_batch = PUZZLES[10].train_big_batch
    own, big, big_again = (weights(trained(10, train)) for train in (loop(10), big_batch, big_batch))
    assert torch.equal(big, big_again) and 0 < (own - big).abs().max() < 1e-12


def test_11_the_order_inside_a_window_matters():
    def shuffle_windows(loader):
        order = torch.cat([start + torch.randperm(64) for start in range(0, 192, 64)])
        return list(zip(*(torch.cat(parts)[order].split(16) for parts in zip(*loader, strict=True)), strict=True))

    def effect(train):
        start = weights(PUZZLES[11].setup()[0])
        return gradient_error(weights(trained(11, train, shuffle_windows)) - start, weights(trained(11, train)) - start)

    assert effect(loop(11)) > 0.05 and effect(PUZZLES[11].train_big_batch) < 1e-10


def test_12_the_first_loss_is_much_lower():
    own, big = first_losses(12)
    assert own < 0.75 * big


@each_puzzle
def test_only_a_loop_without_a_fault_passes_as_it_is(number):
    grade = course.grade(f"puzzle-{number}", loop(number))
    assert grade.status == ("passed" if number in WITHOUT_A_FAULT else "wrong")


@each_puzzle
def test_one_big_batch_is_refused_for_its_memory(number):
    grade = course.grade(f"puzzle-{number}", PUZZLES[number].train_big_batch)
    assert grade.status == "wrong" and "of activations" in grade.expected


@pytest.mark.parametrize("number", range(1, 11))
def test_the_packages_accumulate_passes_with_smaller_micro_batches(number):
    """Puzzles 11 and 12 are left out, because their losses are not means over independent samples."""
    puzzle = PUZZLES[number]
    counts = {6: lambda batch: (batch[1] != -100).sum(), 10: lambda batch: (batch[1] + 1).sum()}

    def train(model, optimizer, loader):
        history = []
        for step, window in enumerate(accumlab.windows(loader, 4)):
            batch = [torch.cat(parts) for parts in zip(*window, strict=True)]
            with torch.no_grad():
                history.append((puzzle.log or puzzle.loss)(model, batch))
            smaller = list(zip(*(column.split(13) for column in batch), strict=True))
            accumlab.accumulate(model, puzzle.loss, smaller, counts.get(number, lambda batch: len(batch[1])))
            torch.nn.utils.clip_grad_norm_(model.parameters(), puzzle.max_norm or float("inf"))
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * (1 - puzzle.decays * step / 3)
            optimizer.step()
            optimizer.zero_grad()
        return history

    grade = course.grade(f"puzzle-{number}", train)
    assert grade.status == "passed", grade


def test_changing_the_inputs_leaves_later_grades_alone():
    model, _, loader = PUZZLES[5].setup()
    before = weights(model), loader[0][0].clone()
    model.head.weight.data.zero_()
    loader[0][0].zero_()
    model, _, loader = PUZZLES[5].setup()
    assert torch.equal(weights(model), before[0]) and torch.equal(loader[0][0], before[1])
    assert course.grade("puzzle-5", loop(5)).status == "passed"


def graded(number, start, edits):
    source = getattr(LESSONS[f"puzzle-{number}"], start)
    for old, new in edits.items():
        assert old in source
        source = source.replace(old, new)
    return grade_source(f"puzzle-{number}", source)


MODEL, STEPS, MEMORY, LOG, ERROR = "big batch's model", "optimizer steps", "of activations", "loss", "no error"
RETAIN = {".backward()": ".backward(retain_graph=True)"}
CLIP = "nn.utils.clip_grad_norm_(model.parameters(), 0.25)"
CLASS_VECTORS = "F.normalize(model.head.weight)"
STEP = "optimizer.step()"

# The puzzle; the text to edit; the edits; words of "Expected".
WRONG = [
    (1, "starter", {" / 4": ""}, MODEL),
    (1, "starter", {"(i + 1) % 4 == 0": "True"}, STEPS),
    (1, "starter", {"optimizer.zero_grad()": ""}, MODEL),
    (1, "solution", RETAIN, MEMORY),
    (1, "solution", {"optimizer.zero_grad()": "optimizer.zero_grad()\n    model.head.bias.data.zero_()"}, "loop ends"),
    (2, "starter", RETAIN, MODEL),
    (2, "starter", {"total + loss": "total + loss.detach().requires_grad_()"}, MODEL),
    (2, "starter", {"        total.backward()\n": "", STEP: f"total.backward(); {STEP}"}, MEMORY),
    (2, "solution", {"total += loss.item()": "total = loss.item()"}, LOG),
    (2, "solution", {"return history": ""}, LOG),
    (2, "solution", {"total += loss.item()": "total += loss"}, "with no graph"),
    (3, "starter", {"append(plain_loss)": "append(plain_loss.item())"}, MEMORY),
    (3, "starter", {"append(plain_loss)": "append(plain_loss.detach())"}, MEMORY),
    (3, "starter", {"+= F.cross_entropy(model(images), labels)": "+= loss.item()"}, LOG),
    (3, "solution", {"history.append(plain_loss)": ""}, LOG),
    (4, "starter", {"i % 4 == 0": "i % 4 == 0 or i == len(loader)"}, "after step 3"),
    (4, "solution", {"len(labels) / total": "1 / len(window)"}, "after step 3"),
    (4, "solution", {"len(loader), 4": "len(loader) - 3, 4"}, STEPS),
    (5, "starter", {"loss.backward()": "(loss / 4).backward()"}, MODEL),
    (5, "starter", {"i % 4 == 0": "True"}, MODEL),
    (6, "starter", {"labels.numel()": "len(labels)"}, MODEL),
    (6, "starter", {"labels.flatten()": "labels.flatten().clamp(min=0)"}, MODEL),
    (6, "solution", {"+= loss.item()": "+= F.cross_entropy(logits, labels.flatten()).item() / 4"}, LOG),
    (7, "starter", RETAIN, MEMORY),
    (7, "starter", {CLASS_VECTORS: f"{CLASS_VECTORS}.detach()"}, MODEL),
    (7, "starter", {CLASS_VECTORS: "model.head.weight"}, MODEL),
    (7, "starter", {"model.body(images)": "model.body(images).detach()"}, ERROR),
    (8, "starter", {"len(loader)": "3"}, "after step 1"),
    (8, "solution", {"len(loader) // 4": "len(loader)"}, "after step 2"),
    (8, "solution", {CLIP: ""}, MODEL),
    (9, "starter", {"layer.eval()": "layer.eval(); layer.momentum = 0"}, "after step 2"),
    (9, "starter", {"layer.eval()": "layer.eval(); layer.track_running_stats = False"}, "after step 2"),
    (10, "starter", {"class_weights[labels].sum().item()": "len(labels)"}, MODEL),
    (10, "starter", {"loss.backward()": "(loss / 4).backward()"}, MODEL),
    (11, "solution", {"all_rewards.mean()": "rewards.mean()"}, MODEL),
    (11, "solution", {"all_rewards.std()": "rewards.std()"}, MODEL),
    (11, "solution", {"0.1 *": "0.4 *"}, MODEL),
    (11, "starter", {"(rewards - rewards.mean()) / rewards.std()": "rewards"}, MODEL),
    (12, "starter", {" / len(window)": ""}, MODEL),
    (12, "solution", {"_rows.grad)": "_rows.grad / 4)"}, MODEL),
    (12, "solution", {"torch.cat(right)": "torch.cat(right).detach()", "model(copies).backward": "id"}, MODEL),
    (12, "solution", {"torch.no_grad()": "torch.enable_grad()", "in zip(window, left, right)": "in []"}, MEMORY),
]
RIGHT = [
    (1, "starter", {"optimizer.zero_grad()": "if i % 4 == 0: model.zero_grad(set_to_none=False)"}),
    (1, "solution", {" / 4": "", "model.train()": "optimizer.param_groups[0]['lr'] /= 4"}),
    (2, "starter", {"total + loss": "total + loss.detach()", "total.backward": "loss.backward"}),
    (2, "starter", {"total + loss": "loss + (total.detach() if i % 4 else 0)"}),
    (3, "starter", {"labels) / 4": "labels).detach() / 4"}),
    (3, "solution", {"no_grad": "inference_mode"}),
    (4, "solution", {"len(labels) / total": "torch.tensor(len(labels) / total)"}),
    (5, "starter", {"loss.backward()": "(loss / 4).backward()", "parameter.grad /= 4": "pass"}),
    (6, "starter", {"labels.numel()": "(labels >= 0).sum()"}),
    (
        7,
        "starter",
        {
            CLASS_VECTORS: f"(shared := {CLASS_VECTORS}).detach().requires_grad_()",
            STEP: f"shared.backward(class_vectors.grad); {STEP}",
        },
    ),
    (7, "starter", {".backward()": ".backward(retain_graph=True); del loss, features"}),  # each graph dies in time
    (
        8,
        "solution",
        {"(loss / 4)": "loss", CLIP: CLIP.replace("0.25", "1.0") + "; [p.grad.div_(4) for p in model.parameters()]"},
    ),
    (9, "starter", {"model.train()\n    return": "model.train(); model.body[0][1].eval()\n    return"}),
    (9, "starter", {"model.train()": "model.eval()"}),  # this model has no dropout
    (10, "starter", {".item()": ".detach()"}),
    (10, "starter", {"(1, 11).double()": "(1.0, 11)"}),  # graded again, with float64 as the default
    (11, "solution", {"all_rewards.std()": "(all_rewards.std() + 1e-8)"}),
    (
        12,
        "solution",
        {
            "model(images).backward(left_rows.grad)": "first = (model(images) * left_rows.grad).sum()",
            "model(copies).backward(right_rows.grad)": "(first + (model(copies) * right_rows.grad).sum()).backward()",
        },
    ),
]


@pytest.mark.parametrize(("number", "start", "edits", "expected"), WRONG, ids=[str(row[0]) for row in WRONG])
def test_a_wrong_repair_is_refused_for_the_right_reason(number, start, edits, expected):
    grade = graded(number, start, edits)
    assert grade.status == "wrong" and expected in grade.expected, grade


@pytest.mark.parametrize(("number", "start", "edits"), RIGHT, ids=[str(row[0]) for row in RIGHT])
def test_a_right_repair_in_another_style_passes(number, start, edits):
    grade = graded(number, start, edits)
    assert grade.status == "passed", grade


def test_every_puzzle_has_a_wrong_and_a_right_repair_here():
    assert {row[0] for row in WRONG} == {row[0] for row in RIGHT} == set(PUZZLES)
