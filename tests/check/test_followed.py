"""Each faulty script is edited as its report says, and must then train as its repaired twin does."""

import gc
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.check import run_cases
from tests.check.test_cases import HERE, pytestmark, result_of, results  # noqa: F401 (the group shares `results`)

ENTRIES = tomllib.loads((HERE / "followed.toml").read_text())
STEPS = 16  # every fault shows by then
ROUNDING = 1e-4  # as a share of the norm, after that many steps in float32


def script_of(name):
    path = name.split()[0]
    return HERE / ("reports" if path.startswith("faulty/") else "cases") / f"{path}.py"


def twin_of(script):
    if script.parent.name == "faulty":
        return script.parents[1] / "fixed" / script.name
    return script.with_stem(f"{script.stem}_fixed")


def edited(text, edits):
    for old, new in edits:
        assert text.count(old) == 1, f"{old!r} is there {text.count(old)} times"
        text = text.replace(old, new)
    return text


def versions(name):
    script = script_of(name)
    faulty = script.read_text()
    return {"faulty": faulty, "followed": edited(faulty, ENTRIES[name]["edits"]), "twin": twin_of(script).read_text()}


def flat(tensors):
    return torch.cat([tensor.detach().double().flatten() for tensor in tensors])


def graph_of(tensors):
    nodes, waiting = {}, [tensor.grad_fn for tensor in tensors]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes[node] = None
            waiting.extend(child for child, _ in node.next_functions)
    return list(nodes)


class Recorder:
    """Trains one script in a fork, without the checker, and saves what each step used and left."""

    def __init__(self, script, folder):
        self.folder, self.numbers, self.modules, self.steps = folder, {}, {}, 0
        gc.freeze()  # so that only the script's own objects are searched for graphs
        register_module_forward_pre_hook(lambda module, _: self.modules.setdefault(module))
        register_optimizer_step_post_hook(self.after_step)
        if not re.search(r"optim|Trainer", script.read_text()):
            self.count_each_backward_as_a_step()
        self.stop(run_cases.run_as_main(script))

    def after_step(self, optimizer, *_):
        self.record([weight for group in optimizer.param_groups for weight in group["params"]])

    def count_each_backward_as_a_step(self):
        """An update that is written by hand has no hook."""
        backward = torch.Tensor.backward

        def recorded(loss, **options):
            backward(loss, **options)
            self.record([node.variable for node in graph_of([loss]) if hasattr(node, "variable")][::-1])

        torch.Tensor.backward = recorded

    def record(self, weights):
        self.steps += 1
        gradients = (torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights)
        self.numbers[f"the gradient of step {self.steps}"] = flat(gradients)
        self.numbers[f"the weights at step {self.steps}"] = flat(weights)
        if self.steps == STEPS:
            self.stop(0)

    def stop(self, status):
        if self.modules:  # an average of the weights is in no optimizer
            last = [module for module in self.modules if list(module.parameters(recurse=False))][-1]
            self.numbers["the weights of the last layer to be used"] = flat(last.parameters())
        alive = graph_of(each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
        record = {"numbers": self.numbers, "steps": self.steps, "nodes": len(alive), "status": status}
        torch.save(record, Path(self.folder, f"rank{os.environ.get('RANK', 0)}.pt"))
        sys.stderr.flush()
        os._exit(status)


def train(script):
    if "transformers" in run_cases.needs(script):
        from transformers import BertModel, LlamaModel  # noqa: F401 (or each fork would load them again)
    run_cases.in_forks(script, script.parent, Recorder)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, request):
    """A folder for each version of each selected script, with its output and each rank's record."""
    root = tmp_path_factory.mktemp("followed")
    for name in (item.callspec.params["name"] for item in request.session.items if "trained" in item.fixturenames):
        for version, text in versions(name).items():
            (root / name / version).mkdir(parents=True)
            (root / name / version / "train.py").write_text(text)
    command = [sys.executable, "-m", "tests.check.test_followed", str(root)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=HERE.parents[1])
    assert done.returncode == 0, done.stderr
    return root


def records(folder):
    return [torch.load(path) for path in sorted(folder.glob("rank*.pt"))]


def differences(ranks, twins, leak):
    for ours, theirs in zip(ranks, twins, strict=True):
        if ours["steps"] != theirs["steps"]:
            yield f"{ours['steps']} steps against {theirs['steps']}"
        for what, wanted in theirs["numbers"].items():
            found = ours["numbers"].get(what)
            if found is None or found.shape != wanted.shape:
                yield f"{what}: missing, or of another size"
            elif not (error := (found - wanted).norm()) <= ROUNDING * wanted.norm():  # a NaN differs too
                yield f"{what}: off by {error / wanted.norm():.2g} of the norm"
        # A leak changes no number. Twice the twin's nodes allows for one more graph that is still in a variable.
        if leak and ours["nodes"] > 2 * theirs["nodes"]:
            yield f"{ours['nodes']} graph nodes are alive against {theirs['nodes']}"


@pytest.mark.parametrize("name", ENTRIES)
def test_a_script_that_follows_its_fix_trains_as_its_twin_does(name, trained):
    if not (trained / name / "twin" / "log0").exists():
        pytest.skip("needs the peers extra")
    faulty, followed, twin = (records(trained / name / version) for version in ("faulty", "followed", "twin"))
    for version, ranks in ("followed", followed), ("twin", twin):
        output = (trained / name / version / "log0").read_text()
        assert ranks and all(rank["steps"] and not rank["status"] for rank in ranks), output
    leak = name.startswith("graph-leak/")
    assert list(differences(faulty, twin, leak)), "the comparison doesn't see the fault"
    left = list(differences(followed, twin, leak))
    assert not left, "\n".join(left)


@pytest.mark.parametrize("name", ENTRIES)
def test_the_fix_has_the_words_that_were_followed(name):
    fixes = [finding["fix"] for finding in result_of(script_of(name))["findings"]]
    assert any(ENTRIES[name]["words"] in fix for fix in fixes), fixes


def test_every_script_with_a_twin_and_a_finding_is_followed():
    advised = {script for script, result in results().items() if result["findings"] and twin_of(script).exists()}
    assert advised - set(map(script_of, ENTRIES)) == set()


if __name__ == "__main__":
    list(run_cases.run(sys.argv[1:], train))
