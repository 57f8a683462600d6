"""Lesson 15's grader passes right engines in any style, and catches an engine that gets one rule wrong."""

import gc
import math
import textwrap

import pytest
import torch

from accumlab import course
from accumlab.course.exercises import engine
from tests.course.answers import LESSONS, code_of, grade_source

STEPS = ["15-backward", "15-accumulate", "15-free", "15-versions"]
ADD_TO_GRAD = "grad if self.grad is None else self.grad + grad"
FREE = "if self.saved and not retain_graph:"
ORDER = "reversed(in_order(self.node, []))"
SHARE = "result.storage = self.storage"
NEW_NODE = "self.node = Node(input_nodes, rule, saved)"
NEXT_NODES = "self.input_nodes = input_nodes"
CHECK = "storage.version != version for storage, version in self.saved"
GRADS = "grads = {self.node: 1.0}"
MULTIPLY = "lambda grad, *xs: [grad * x for x in xs], saved)"

# The first step that must catch it; the lines of the shortest program that shows it; edits to the last solution.
FAULTS = {
    "starts .grad at zero": (1, 1, {"self.grad = None": "self.grad = 0.0"}),
    "needs both inputs to require grad": (1, 3, {"if input_nodes:": "if len(input_nodes) == len(inputs):"}),
    "has the wrong derivative of tanh": (1, 3, {"1 - y * y": "1 - y"}),
    "swaps a product's derivatives": (1, 4, {MULTIPLY: MULTIPLY.replace("in xs]", "in xs[::-1]]")}),
    "keeps one path's gradient": (1, 3, {"grads.get(input_node, 0.0) + grad": "grad"}),
    "takes a diamond in the wrong order": (
        1,
        4,
        {
            ORDER: "(todo := [self.node])",
            "results =": "todo += [n for n in dict.fromkeys(node.input_nodes) if n not in todo]; results =",
        },
    ),
    "gives a result a .grad": (1, 3, {GRADS: f"self.node.input_nodes and self.accumulate(1.0); {GRADS}"}),
    "overwrites .grad": (2, 3, {ADD_TO_GRAD: "grad"}),
    "ignores a cleared .grad": (2, 4, {ADD_TO_GRAD: "self.sum = getattr(self, 'sum', 0.0) + grad"}),
    "keeps the nodes' gradients": (2, 4, {GRADS: "grads = vars(self).setdefault('kept', {}); grads[self.node] = 1.0"}),
    "frees nodes that saved nothing": (2, 4, {FREE: "if self.input_nodes and not retain_graph:"}),
    "drops the edges after backward": (
        2,
        4,
        {"0.0) + grad\n": "0.0) + grad\n            node.input_nodes = node.input_nodes if retain_graph else []\n"},
    ),
    "doesn't free": (3, 4, {FREE: "if False:"}),
    "frees only the first node": (3, 5, {"[node], retain_graph)": "[node], retain_graph or node is not self.node)"}),
    "ignores retain_graph": (3, 4, {FREE: "if self.saved:"}),
    "retains only the first node": (3, 5, {"[node], retain_graph)": "[node], retain_graph and node is self.node)"}),
    "retains for good": (
        3,
        5,
        {FREE: "self.kept = retain_graph or getattr(self, 'kept', False)\n        if self.saved and not self.kept:"},
    ),
    "raises another type of error": (3, 4, {'RuntimeError("Trying': 'ValueError("Trying'}),
    "says both errors at once": (3, 4, {"a second time": "a second time, or inplace"}),
    "keeps saved values after backward": (3, 5, {"self.saved = None": "self.old, self.saved = self.saved, None"}),
    "keeps its inputs alive": (3, 4, {NEW_NODE: f"{NEW_NODE}; self.node.inputs = inputs"}),
    "keeps every node on a tape": (
        3,
        3,
        {"class Node:": "TAPE = []\nclass Node:", NEXT_NODES: f"{NEXT_NODES}; TAPE.append(self)"},
    ),
    "saves an input that PyTorch doesn't": (
        3,
        5,
        {MULTIPLY: "lambda grad, *xs: [grad * x for x in xs[2:]], [self, other, *saved])"},
    ),
    "saves the input of tanh": (3, 4, {"(1 - y * y)], [result]": "(1 - math.tanh(y) ** 2)], [self]"}),
    "detach keeps requires_grad": (3, 2, {"Value(self.data)": "Value(self.data, self.requires_grad)"}),
    "detach keeps the graph alive": (3, 5, {SHARE: f"{SHARE}; result.source = self.node"}),
    "detach copies": (4, 2, {SHARE: "pass"}),
    "detach has its own version counter": (
        4,
        4,
        {SHARE: f"{SHARE}; result.own = True", "version += 1": "version += not hasattr(self, 'own')"},
    ),
    "doesn't check versions": (4, 4, {CHECK: "[]"}),
    "checks only the first saved value": (4, 5, {CHECK: f"{CHECK}[:1]"}),
    "compares the version with zero": (4, 4, {"!= version": "!= 0"}),
    "counts only one change": (4, 5, {"version += 1": "version = 1"}),
    "doesn't count adding zero": (4, 4, {"version += 1": "version += number != 0"}),
    "checks versions of values that weren't saved": (
        4,
        4,
        {
            "self.version = 0": "self.version = 0; self.counter = [0]",
            "version += 1": "version += 1; self.storage.counter[0] += 1",
            NEXT_NODES: f"{NEXT_NODES}; self.counters = []",
            NEW_NODE: f"{NEW_NODE}; self.node.counters = [(v.storage.counter, *v.storage.counter) for v in inputs]",
            f"any({CHECK})": f"any({CHECK}) or any(now != [then] for now, then in self.counters)",
        },
    ),
    "confuses the two errors": (4, 4, {"by an inplace operation": "a second time"}),
}


def faulty(edits):
    source = LESSONS[STEPS[-1]].solution
    for old, new in edits.items():
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source


@pytest.mark.parametrize("fault", FAULTS)
def test_one_wrong_rule_is_caught_at_its_step_with_a_short_program(fault):
    step, lines, edits = FAULTS[fault]
    source = faulty(edits)
    grade = grade_source(STEPS[step - 1], source)
    assert grade.status == "wrong" and len(grade.message.splitlines()[1:]) <= lines, grade
    assert not any(name in grade.got for name in ("NameError", "TypeError", "AttributeError", "KeyError")), grade
    assert step == 1 or grade_source(STEPS[step - 2], source).status == "passed"


@pytest.mark.parametrize("step", range(4))
def test_each_solution_passes_its_own_step_and_not_the_next(step):
    statuses = [grade_source(name, LESSONS[STEPS[step]].solution).status for name in STEPS[step : step + 2]]
    assert statuses == ["passed", "wrong"][: len(statuses)]


class Closures:
    """Saves whole values, has reference cycles, and checks every node before it runs any, oldest first."""

    made = 0

    def __init__(self, data, requires_grad=False):
        self.cell, self.requires_grad, self.grad = [float(data), 0], requires_grad, None
        Closures.made += 1
        self.step = {"number": Closures.made, "edges": [], "saved": [], "freed": False, "leaf": self}

    data = property(lambda self: self.cell[0])

    def _made_from(self, *edges):
        del self.step["leaf"]
        for source, needed, derivative in edges:
            if source.requires_grad:
                self.requires_grad = True
                self.step["edges"].append((source.step, derivative))
                self.step["saved"] += [(needed, needed.cell[1])] if needed else []
        return self

    def __add__(self, other):
        return Closures(self.data + other.data)._made_from((self, None, lambda: 1), (other, None, lambda: 1))

    def __mul__(self, other):
        return Closures(self.data * other.data)._made_from((self, other, lambda x: x), (other, self, lambda x: x))

    def tanh(self):
        result = Closures(math.tanh(self.data))
        return result._made_from((self, result, lambda y: (1 - y) * (1 + y)))

    def detach(self):
        result = Closures(0)
        result.cell = self.cell
        return result

    def add_(self, number):
        self.cell[:] = self.data + number, self.cell[1] + 1
        return self

    def backward(self, retain_graph=False):
        steps, waiting = {}, [self.step]
        while waiting:
            step = waiting.pop()
            steps[step["number"]] = step
            waiting += [source for source, _ in step["edges"] if source["number"] not in steps]
        for _, step in sorted(steps.items()):
            if any(value.cell[1] != version for value, version in step["saved"]):
                raise RuntimeError("inplace")
            if step["freed"]:
                raise RuntimeError("second time")
        grads = dict.fromkeys(steps, 0) | {self.step["number"]: 1}
        for number, step in sorted(steps.items(), reverse=True):
            if "leaf" in step:
                step["leaf"].grad = (step["leaf"].grad or 0) + grads[number]
            for place, (source, derivative) in enumerate(step["edges"]):
                needed = [value.data for value, _ in step["saved"][place : place + 1]]
                grads[source["number"]] += grads[number] * derivative(*needed)
            if step["saved"] and not retain_graph:
                step.update(saved=[], freed=True)


def test_right_engines_in_other_styles_pass():
    assert course.grade(STEPS[-1], Closures).status == "passed"
    other_order = faulty({"in node.input_nodes:": "in node.input_nodes[::-1]:"})
    assert grade_source(STEPS[-1], other_order).status == "passed"


def test_where_both_errors_apply_either_is_accepted(monkeypatch):
    monkeypatch.setattr(engine, "_both_errors_apply", lambda _: False)
    grade = course.grade(STEPS[-1], Closures)  # it passes above, so that allowance was needed
    assert "second time" in grade.expected + grade.got and "inplace" in grade.expected + grade.got


class Recursive:
    """Has no nodes, and follows each path on its own, which is enough until graphs are freed."""

    def __init__(self, data, requires_grad=False, inputs=()):
        self.inputs = [(value, derivative) for value, derivative in inputs if value.requires_grad]
        self.data, self.requires_grad, self.grad = data, requires_grad or bool(self.inputs), None

    def __add__(self, other):
        return Recursive(self.data + other.data, inputs=[(self, 1), (other, 1)])

    def __mul__(self, other):
        return Recursive(self.data * other.data, inputs=[(self, other.data), (other, self.data)])

    def tanh(self):
        return Recursive(math.tanh(self.data), inputs=[(self, 1 - math.tanh(self.data) ** 2)])

    def backward(self, grad=1):
        if not self.inputs:
            self.grad = (self.grad or 0) + grad
        for value, derivative in self.inputs:
            value.backward(grad * derivative)


def test_the_first_two_steps_ask_for_no_particular_design():
    assert [course.grade(name, Recursive).status for name in STEPS[:3]] == ["passed", "passed", "wrong"]


def test_the_program_that_is_shown_runs_and_gives_what_was_expected_on_pytorch():
    grade = grade_source(STEPS[1], LESSONS[STEPS[0]].solution)
    program = grade.message.partition("\n")[2]
    scope = {"Value": torch.tensor}
    exec(textwrap.dedent(program), scope)
    attribute, right = grade.expected.split(" is ")
    assert eval(attribute, scope).item() == float(right) == 2 and grade.got == f"{attribute} is 1.0"
    assert program in repr(grade) and f">{program}</pre>" in grade._repr_html_()


def test_a_crash_shows_the_engines_own_line_and_leaves_the_collector_as_it_was(freeze):
    grade = grade_source(STEPS[0], faulty({"math.tanh": "maths.tanh"}))
    assert "NameError" in grade.got and "this line: result = Value(maths.tanh(self.data))" in grade.got
    assert gc.get_freeze_count() == 0


@pytest.mark.parametrize("name", STEPS)
def test_the_starter_is_untouched_and_what_is_no_engine_is_wrong(name):
    starter = next(source for source in code_of("15") if source.startswith("class Value"))
    assert grade_source(name, starter.rpartition("\n")[0]).status == "untouched"
    assert course.grade(name, 3).expected == "your class Value"
