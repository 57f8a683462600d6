"""Each answer gets the right grade and message.

The worked solutions are graded in their notebooks, in tests/lessons.
"""

import tomllib
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from accumlab import course
from accumlab.course.exercises import EXERCISES, ranks
from tests.course.answers import LESSONS, code_of, grade_source

STARTER = None
NO_CAUSE = ""
IN_LOOP = "(loss_fn(model, batch) / len(window)).backward()"
LOOP = f"for batch in window:\n        {IN_LOOP}"
AT_ONCE = "loss_fn(model, [torch.cat(parts) for parts in zip(*window)]).backward()"
DETACH = "state = tuple(part.detach() for part in state)"
BY_GRAD = "return [torch.autograd.grad(model(x).max(), x)[0] for model in models]"
SHARE = "(loss_fn(model, batch) * len(batch[0]) / len(images))"
CLIP = "clip_grad_norm_(model.parameters(), max_norm)"
REPLAY = "for batch, rows in zip(window, cache):\n        model(batch).backward(rows.grad)"
RETAINED = "still held its saved tensors after its backward"
PILED = "Backward had not yet gone through one graph"
NO_BACKWARD = "No backward pass reached the model."
FREED = "an earlier backward had freed"
NOT_AT_THE_END = "if window[-1] is not loader[-1]: optimizer.zero_grad()"

ZEROED_THEN_CLONED = """gradients = []
    for model in models:
        model(x).max().backward()
        x.grad.zero_()
        gradients.append(x.grad.clone())
    return gradients"""
ITEM_AT_THE_END = """def validate(model, loss_fn, loader):
    total = 0
    for batch in loader:
        total += loss_fn(model, batch)
    return total.item() / len(loader)"""
ONLY_DROPOUT_TRAINS = """def start_epoch(model):
    model.eval()
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.train()"""
ONLY_LEAVES_TRAIN = """def start_epoch(model):
    for layer in model.modules():
        if not list(layer.children()):
            layer.train("BatchNorm" not in type(layer).__name__)"""
FROZEN_TOO_EARLY = """def start_epoch(model):
    for layer in model.modules():
        layer.training = False
    model.train()
"""
ONE_BACKWARD = """def backward_window(ddp, loss_fn, window):
    (sum(loss_fn(ddp, batch) for batch in window) / len(window)).backward()
"""
NO_SYNC = """def backward_window(ddp, loss_fn, window):
    for batch in window:
        with nullcontext() if batch is window[-1] else ddp.no_sync():
            (loss_fn(ddp, batch) / len(window)).backward()"""
WINDOW_MEANS = """def train(model, loss_fn, optimizer, loader, window_length):
    history = []
    for start in range(0, len(loader), window_length):
        losses = [loss_fn(model, batch) for batch in loader[start : start + window_length]]
        torch.stack(losses).mean().backward()
        history += [loss.item() for loss in losses]
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return history"""

# The exercise; a number, STARTER, a whole function, or edits to the solution; words of "Got"; words of the cause.
WRONG = [
    ("00-steps", 125, "125", "number of micro-batches"),
    ("00-steps", 31, "31", "short window is still stepped"),
    ("00-steps", 7, "7", NO_CAUSE),
    ("00-steps", "many", "'many'", NO_CAUSE),
    ("00-window", STARTER, "no gradient", NO_BACKWARD),
    ("00-window", {" / len(window)": ""}, "weights 1, 1, 1, 1", "4 times too large"),
    ("00-window", {"len(window)": "8"}, "0.125", "2 times too small"),
    ("00-window", {"len(window)": "4"}, "weights 0.25, 0.25, 0.25", "too small"),
    ("00-window", {IN_LOOP: f"model.zero_grad(); {IN_LOOP}"}, "0, 0, 0, 0.25", "cleared after backward passes 1, 2, 3"),
    ("00-window", {IN_LOOP: f"{IN_LOOP}; model.zero_grad()"}, "no gradient", "cleared after the last backward"),
    ("00-window", {"in window": "in window[1:]"}, "weights 0, 0.25", "not computed for micro-batch 1"),
    ("00-window", {LOOP: "(sum(loss_fn(model, b) for b in window) / 4).backward()"}, "4 graphs alive", PILED),
    ("00-window", {LOOP: AT_ONCE}, "one forward pass over 20 samples", NO_CAUSE),
    ("00-window", {"loss_fn(": "los_fn("}, "NameError", "this line: (los_fn(model, batch)"),
    ("01-one-backward", STARTER, "second time", FREED),
    ("01-one-backward", {" / len(masks)": ""}, "weights 1, 1, 1, 1", "4 times too large"),
    ("01-one-backward", {"(images)": "(images).detach().requires_grad_()"}, "no gradient", "stopped before it reached"),
    ("01-one-backward", {"outputs[i]": "model(images[i : i + 1])[0]"}, "5, though the gradient is right", NO_CAUSE),
    ("01-cut", {"    outputs.backward(cut.grad)\n": ""}, "no gradient", "stopped before it reached"),
    (
        "01-cut",
        {"cut[i]": "outputs[i]", ".backward()": ".backward(retain_graph=True)", "outputs.backward(cut.grad)": ""},
        "4, though the gradient is right",
        NO_CAUSE,
    ),
    (
        "01-cut",
        {"for i in range(len(masks)):\n        (sample_loss(cut[i], masks[i])": "(sum(map(sample_loss, cut, masks))"},
        "4 alive at once",
        PILED,
    ),
    (
        "01-cut",
        {
            "    for i": "    kept = []\n    for i",
            "(sample_loss(cut[i], masks[i])": "kept.append(sample_loss(cut[i], masks[i])); (kept[-1]",
            ".backward()": ".backward(retain_graph=True)",
        },
        "4 alive at once",
        RETAINED,
    ),
    ("01-silent", 0, "0", "No error here"),
    ("01-silent", 2, "2", "adds up"),
    ("02-running-total", STARTER, "weights 1, 0.75, 0.5, 0.25", "their losses 4, 3, 2, 1 times"),
    ("02-running-total", {"        loss.back": "    loss.back"}, "0, 0, 0, 0.25", "the loss of micro-batches 1, 2, 3"),
    ("02-running-total", {"backward()": "backward(retain_graph=True)"}, "2 graphs alive", RETAINED),
    ("02-running-total", f"def backward_window(model, loss_fn, window):\n    {AT_ONCE}", "over 20 samples", NO_CAUSE),
    ("02-input-gradients", STARTER, "other numbers", "same tensor"),
    (
        "02-input-gradients",
        {"torch.autograd.grad(model(x).max(), x)[0]": "model(x).max().backward() or x.grad.clone()"},
        "g₀, g₀ + g₁",
        "earlier models' gradients",
    ),
    ("02-input-gradients", {"[0]": ""}, "entry 1 is a tuple", NO_CAUSE),
    ("02-input-gradients", {BY_GRAD: ZEROED_THEN_CLONED}, "only zeros", NO_CAUSE),
    ("02-input-gradients", {"return ": ""}, "None", NO_CAUSE),
    ("02-triangle", 15, "15", "all five steps"),
    ("03-tokens", STARTER, "0.333, 0.333, 0.333", "their counts differ"),
    ("03-tokens", {"(labels != -100).sum()": "labels.numel()"}, "weights 0.474, 0.158, 0.368", NO_CAUSE),
    ("03-tokens", {" / sum(counts)": ""}, "weights 11, 4, 14", "29 times too large"),
    ("03-epoch", STARTER, "2", "1 backward pass at the end had no step"),
    ("03-epoch", {"len(batch[1]) / total": "1 / window_length"}, "0.333 times that", "3 times too small"),
    ("03-epoch", {"len(batch[1]) / total": "1 / len(window)"}, "0.5, 0.5", "their counts differ"),
    ("03-epoch", {"optimizer.zero_grad()": ""}, "another gradient", "still held the previous step's gradient"),
    ("03-epoch", {"optimizer.zero_grad()": NOT_AT_THE_END}, "gradient still in it", NO_CAUSE),
    ("03-class-weights", {"class_weights[labels].sum()": "len(labels)"}, "9", "number of samples"),
    ("03-class-weights", {"[labels]": ""}, "15.29", "sum of the four class weights"),
    ("03-class-weights", {".sum()": ""}, "shape [9]", NO_CAUSE),
    ("04-budget", STARTER, "MB", "largest forward pass took 47 images"),
    ("04-budget", {"split(5)": "split(8)"}, "MB", "largest forward pass took 8 images"),
    ("04-budget", {"split(5)": "chunk(2)"}, "MB", "largest forward pass took 24 images"),
    ("04-budget", {"split(5)": "split(1)"}, "47", NO_CAUSE),
    ("04-budget", {"len(batch[0])": "5"}, "0.106, 0.106", "their counts differ"),
    ("04-budget", {SHARE: f"model.zero_grad(); {SHARE}"}, "weights 0, 0", "cleared after backward passes 1, 2"),
    ("04-budget", {f"{SHARE}.back": f"loss = {SHARE}\n    loss.back"}, "weights 0, 0", "No backward pass went through"),
    ("04-budget", {" / len(images)": ""}, "weights 5, 5", "47 times too large"),
    ("04-budget", {SHARE: "loss_fn(model, batch)"}, "weights 1, 1", "their counts differ"),
    ("04-budget", {f"{SHARE}.backward(": f"loss = {SHARE}; loss.backward(retain_graph=True"}, "MB", RETAINED),
    ("04-budget", {"(5)": "(6)", "backward()": "backward(retain_graph=True)"}, "MB", "freed none of the saved tensors"),
    ("04-budget", {".backward()": ""}, "no gradient", NO_BACKWARD),
    (
        "04-budget",
        {"    for": "    total = 0\n    for", f"{SHARE}.back": f"total += {SHARE}\n    total.back"},
        "MB",
        "10 graphs were alive at once",
    ),
    ("04-largest", 48, "48", "the model itself"),
    ("04-largest", 32, "32", "Adam keeps"),
    ("05-truncate", STARTER, "inplace operation", "was changed before backward reached it"),
    ("05-truncate", {DETACH: "state = None"}, "h all zeros and c all zeros", NO_CAUSE),
    ("05-truncate", {DETACH: "state = state[0].detach(), 0 * state[1].detach()"}, "left and c all zeros", NO_CAUSE),
    ("05-truncate", {DETACH: "state = state[0].detach(), state[1]"}, "second time", FREED),
    ("05-truncate", {DETACH: "state = state.detach()"}, "'tuple' object", "this line: state = state.detach()"),
    ("05-truncate", {"optimizer.zero_grad()": ""}, "another gradient", "still held the previous step's gradient"),
    ("05-truncate", {"backward()": "backward(retain_graph=True)"}, "2 graphs alive", RETAINED),
    ("05-validate", STARTER, "a graph in 5 of 5", "5 of those graphs were alive at once"),
    ("05-validate", ITEM_AT_THE_END, "a graph in 5 of 5", "5 of those graphs were alive at once"),
    ("05-validate", {"torch.no_grad()": "torch.enable_grad()"}, "a graph in 5 of 5", "Autograd was on."),
    ("05-validate", {" / len(loader)": ""}, "", "their sum"),
    ("05-validate", {"model.eval()": "model.requires_grad_(False)"}, "requires_grad=False", NO_CAUSE),
    ("06-freeze", STARTER, "9 in train mode", "later back in train mode"),
    ("06-freeze", {"layer.eval()": "layer.eval"}, "9 in train mode", NO_CAUSE),
    ("06-freeze", FROZEN_TOO_EARLY, "9 in train mode", NO_CAUSE),
    ("06-freeze", {"modules()": "children()"}, "6 in train mode", "Every nested one was missed"),
    ("06-freeze", {"nn.BatchNorm1d, ": ""}, "3 in train mode", "Every BatchNorm1d was missed"),
    ("06-freeze", {", nn.BatchNorm3d": ""}, "3 in train mode", "Every BatchNorm3d was missed"),
    ("06-freeze", {", nn.BatchNorm2d, nn.BatchNorm3d": ""}, "6 in train", "Every BatchNorm2d, BatchNorm3d was missed"),
    ("06-freeze", {"model.train()": "model.eval()"}, "Conv2d, Dropout, GroupNorm", NO_CAUSE),
    ("06-freeze", ONLY_DROPOUT_TRAINS, "InstanceNorm2d, LayerNorm, Sequential in eval mode", NO_CAUSE),
    ("06-freeze", ONLY_LEAVES_TRAIN, "Sequential in eval mode", NO_CAUSE),
    ("06-variance", STARTER, "", "means differ too"),
    ("06-variance", {"(sizes * means).sum() / sizes.sum()": "means.mean()"}, "", "plain mean of the means"),
    ("06-variance", {"variances + ": ""}, "", "without the spread inside"),
    ("06-variance", {"return ": "return variances.mean() + means.var()  # "}, "", "divided by n − 1"),
    ("06-variance", {"return ": ""}, "None", NO_CAUSE),
    ("07-one-step", STARTER, "a norm of", "still scaled by 1024"),
    ("07-one-step", {"scaler.unscale_(optimizer)": ""}, "a norm of", "clipped while still scaled"),
    ("07-one-step", {"    scaler.unscale_": "        scaler.unscale_"}, "already been called", "once a window"),
    ("07-one-step", {CLIP: ""}, "a norm of", "unclipped"),
    ("07-one-step", {"(), max_norm)": "(), 1.0)"}, "the right direction, with a norm of 1", NO_CAUSE),
    ("07-one-step", {"(), max_norm)": "(), min(max_norm, 5))"}, "a norm of 5", NO_CAUSE),
    ("07-one-step", {"clip_grad_norm_": "nn.utils.clip_grad_value_"}, "a norm of", "Each number in it was limited"),
    ("07-one-step", {" / len(window)": ""}, "weights 1, 1, 1", "3 times too large"),
    ("07-one-step", {"scaler.update()": ""}, "1024", "never updated"),
    ("07-one-step", {"optimizer.zero_grad()": ""}, "gradient still in it", NO_CAUSE),
    ("07-one-step", {"scaler.step(optimizer)": "optimizer.step()"}, "not finite", NO_CAUSE),
    ("07-one-step", {"scaler.step(": "scaler.update(); scaler.step("}, "2048", "updated before the step"),
    ("07-one-step", {"scaler.step(": "optimizer.zero_grad(); scaler.step("}, "no gradient", "cleared after the last"),
    ("07-schedule", 750, "750", "counts micro-batches"),
    ("07-schedule", 93, "93", "short last window"),
    ("08-no-sync", ONE_BACKWARD, "4 graphs", "had not yet gone through"),
    ("08-no-sync", STARTER, "4", "numbers 1, 2, 3, 4 ran outside no_sync"),
    ("08-no-sync", NO_SYNC.replace("batch is", "batch is not"), "3", "numbers 1, 2, 3 ran outside no_sync"),
    ("08-no-sync", {"len(window))": "len(window) * 2)"}, "weights 0.25", "2 times too large"),
    ("08-no-sync", {"    (loss_fn(ddp, window[-1])": "        (loss_fn(ddp, window[-1])"}, "0", "Every forward pass"),
    (
        "08-no-sync",
        {"window[-1])": "window[-1] if dist.get_rank() == 0 else windw)"},
        "NameError: name 'windw' is not defined (on rank 1)",
        "this line: (loss_fn(ddp, window[-1] if",
    ),
    ("08-weight", {"world_size * ": ""}, "0.15", "DDP divides by the number of ranks"),
    ("09-cache", STARTER, "an error of", "never saw more than 8 of the 48 rows"),
    ("09-cache", {"rows.grad": "rows.grad / len(window)"}, "an error of", "6 times too small"),
    ("09-cache", {"model(batch).backward(rows.grad)": "pass"}, "no gradient", "No forward pass built a graph"),
    ("09-cache", {"no_grad": "enable_grad", "model(batch).backward(rows.grad)": "pass"}, "6 graphs alive", PILED),
    (
        "09-cache",
        {REPLAY: "model(torch.cat(window)).backward(torch.cat([rows.grad for rows in cache]))"},
        "one forward pass over 48 samples",
        NO_CAUSE,
    ),
    ("09-cache", {"model(batch).back": "model.zero_grad(); model(batch).back"}, "an error of", "cleared after"),
    ("09-negatives", 1023, "1023", "same forward pass"),
    ("10-measure", {'== "same"': '!= "different"'}, "True", '"undecided"'),
    ("10-measure", {'result.verdict == "same"': "result.verdict"}, "'same'", 'Its verdict is "same"'),
    ("10-measure", {"train(8, 4)": "train(8, 1)"}, "train(8, 1)", NO_CAUSE),
    ("10-kind", "stale-grad", "stale-grad", "stepped twice"),
    ("10-kind", "graph-leak", "graph-leak", NO_CAUSE),
    ("10-kind", "oops", "'oops'", NO_CAUSE),
    ("10-repair", STARTER, "weights 1, 1, 1, 1", "4 times too large"),
    ("10-repair", {"(loss / window_length)": "loss"}, "weights 1, 1, 1, 1", "4 times too large"),
    (
        "10-repair",
        {"/ window_length)": "/ (10 * window_length))", "nn.utils.clip_grad_norm_(model.parameters(), 1.0)": ""},
        "weights 0.025",
        "10 times too small",
    ),
    (
        "10-repair",
        {"(loss / window_length)": "loss", "1.0)": "1.0); [p.grad.div_(window_length) for p in model.parameters()]"},
        "the right direction, with a norm of 0.25",
        NO_CAUSE,
    ),
    ("10-repair", {"loss.item()": "loss.item"}, "entries of type builtin_function_or_method", NO_CAUSE),
    ("10-repair", {"loss.item()": "loss"}, "tensors with a grad_fn", "keeps its micro-batch's graph"),
    ("10-repair", {"nn.utils.clip_grad_norm_(model.parameters(), 1.0)": ""}, "a norm of", "unclipped"),
    ("10-repair", {"(i + 1) % window_length == 0": "True"}, "12", "The steps came after 1, 1, 1"),
    ("10-repair", WINDOW_MEANS, "4 graphs alive at once", PILED),
    ("11-noise", STARTER, "", "with nothing done to it"),
    ("11-noise", {"big - noise / window_size, noise": "noise, big - noise / window_size"}, "", "signal comes first"),
    ("11-noise", {"window_size, noise": "window_size, noise / micro_batch_size"}, "", "in one micro-batch"),
    ("11-noise", {"window_size, noise": "window_size, (small - big) * micro_batch_size"}, "", "endless window"),
    ("11-noise", {"window_size, noise": "window_size, 2 * noise"}, "", NO_CAUSE),
    ("11-noise", {"big - noise / window_size, noise": "noise / big"}, "", NO_CAUSE),
    ("11-noise", {"big - noise / window_size": "big"}, "", "still has noise in it"),
    ("11-noise", {"big - noise / window_size": "(big - noise / window_size).relu()"}, "", "cut off"),
    ("11-steps", 375, "375", "far below the critical batch size"),
    ("11-steps", 1000, "1000", "endless batch"),
    ("12-count", {"!= -100": "> 0"}, "", NO_CAUSE),
    ("12-count", STARTER, "30", "every token that isn't padding"),
    ("12-count", {"[:, 1:]": ""}, "15", "first column"),
    ("12-count", {"[:, 1:]": "[:, :-1]"}, "13", "last column"),
    ("12-count", {"in window": "in window[:1]"}, "5", NO_CAUSE),
    ("12-z-loss", STARTER, "", "micro-batch's own tokens"),
    ("12-z-loss", {"0.01": "0"}, "", "cross-entropy alone"),
    ("12-z-loss", {" / num_items_in_batch": ""}, "", "not divided"),
    ("12-z-loss", {"num_items_in_batch\n": "max(1, len(labels))\n"}, "", "mean over this micro-batch's own"),
    ("12-z-loss", {"logits.logsumexp": "logits.detach().logsumexp"}, "off", NO_CAUSE),
]


def graded(name, answer):
    if isinstance(answer, dict):
        source = LESSONS[name].solution
        for old, new in answer.items():
            assert old in source
            source = source.replace(old, new)
        return grade_source(name, source)
    if answer is STARTER or str(answer).startswith("def "):
        return grade_source(name, answer or LESSONS[name].starter)
    return course.grade(name, answer)


@pytest.mark.parametrize(("name", "answer", "got", "cause"), WRONG, ids=[f"{r[0]}-{i}" for i, r in enumerate(WRONG)])
def test_a_wrong_answer_is_told_what_was_seen_and_no_more(name, answer, got, cause):
    grade = graded(name, answer)
    assert grade.status == "wrong" and grade.expected and grade.got and got in grade.got
    assert cause in grade.message if cause else grade.message == "" and "Seen" not in repr(grade)


def test_every_exercise_has_a_wrong_answer_here():
    fresh = {answer.values[0]["exercise"] for answer in FRESH if not answer.values[0]["right"]}
    assert {row[0] for row in WRONG} | fresh == set(EXERCISES)


def test_the_lessons_own_no_sync_loop_is_right():
    cell = next(source for source in code_of("08") if "def no_sync_around_both" in source)
    answer = "def backward_window(ddp, own_loss_fn, window):\n    no_sync_around_both(ddp, window)"
    setting = "from accumlab.experiments.tasks import class_loss as loss_fn, label_count as tokens"
    assert grade_source("08-no-sync", f"{setting}\n{cell}\n{answer}").status == "passed"


@pytest.mark.slow
def test_ranks_that_wait_for_each_other_are_stopped(monkeypatch):
    monkeypatch.setattr(ranks, "TIMEOUT", 1)
    grade = graded("08-no-sync", "def backward_window(ddp, loss_fn, window):\n    dist.get_rank() or dist.barrier()")
    assert (grade.status, grade.expected) == ("wrong", "both ranks to finish")


def test_a_step_that_clears_first_is_right():
    edits = {"optimizer.zero_grad()": "", "for batch in": "optimizer.zero_grad()\n    for batch in"}
    assert graded("07-one-step", edits).status == "passed"


def test_a_validation_loss_that_is_weighted_by_samples_is_right():
    edits = {".item() for": ".item() * len(batch[1]) for", "len(loader)": "sum(len(y) for _, y in loader)"}
    assert graded("05-validate", edits).status == "passed"


def test_a_micro_batch_without_labels_needs_a_loss_that_backward_can_go_through():
    header, body = LESSONS["12-z-loss"].solution.split("\n", 1)
    shortcut = "    if (labels[:, 1:] == -100).all(): return torch.tensor(0.0)"
    assert "with no graph" in graded("12-z-loss", f"{header}\n{shortcut}\n{body}").got


def test_praise_mentions_a_model_left_in_train_mode():
    assert "train mode" not in graded("05-validate", {}).message
    assert "train mode" in graded("05-validate", {"model.eval()": ""}).message


FRESH = [
    pytest.param(answer, id=f"{path.stem}-{answer['exercise']}-{number}")
    for path in sorted(Path(__file__).with_name("fresh_answers").glob("*.toml"))
    for number, answer in enumerate(tomllib.loads(path.read_text("utf-8"))["answer"])
]


@pytest.mark.filterwarnings("ignore::UserWarning")  # torch's own, about the wrong answers
@pytest.mark.parametrize("answer", FRESH)
def test_an_answer_written_from_the_lesson_alone(answer):
    grade = grade_source(answer["exercise"], answer["code"])
    assert grade.status == ("passed" if answer["right"] else "wrong"), f"{answer['why']}\n{grade}"


def test_grading_leaves_the_random_state_alone_and_escapes_what_it_shows():
    before = torch.get_rng_state()
    course.grade("00-window", lambda *_: None)
    assert torch.equal(before, torch.get_rng_state())
    assert "<script>" not in course.grade("10-kind", "<script>")._repr_html_()
    with pytest.raises(ValueError, match="choose from"):
        course.grade("99", 1)


@pytest.fixture(scope="module")
def pool():
    with ranks.Workers(2, "cpu") as workers:
        yield workers


@pytest.fixture(autouse=True)
def one_pair_of_ranks_for_every_answer(pool, monkeypatch):
    """Starting two ranks takes seconds, and grading an answer on them hardly any time."""
    monkeypatch.setattr(ranks, "Workers", lambda *_: nullcontext(pool))


def test_an_answer_may_make_tensors_of_the_default_type():
    def train_chunks(model, optimizer, chunks):
        state = (torch.zeros(1, len(chunks[0][0]), model.lstm.hidden_size),) * 2
        for x, y in chunks:
            prediction, state = model(x, state)
            optimizer.zero_grad()
            F.mse_loss(prediction, y).backward()
            optimizer.step()
            state = tuple(part.detach() for part in state)

    def weighted_count(labels, weights):
        logits = torch.randn(len(labels), len(weights))
        return F.cross_entropy(logits, labels, weights, reduction="sum") / F.cross_entropy(logits, labels, weights)

    assert (
        course.grade("05-truncate", train_chunks).status
        == course.grade("03-class-weights", weighted_count).status
        == "passed"
    )
    assert torch.get_default_dtype() == torch.float32
