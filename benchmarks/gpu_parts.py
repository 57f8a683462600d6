"""The parts of gpu.py. Each yields (key, value) pairs, which are saved as they come."""

import importlib.util
import json
import os
import re
import runpy
import sys
import traceback
import types
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock

import torch

import accumlab
from accumlab import experiments
from accumlab._files import write_json
from accumlab.experiments import models, tasks
from accumlab.experiments.fit import adamw

ROOT = Path(__file__).resolve().parents[1]
JUPYTER = ["IPython", "IPython.display", "IPython.core.error", "ipywidgets", "anywidget", "traitlets"]
CUDA_TESTS = ["exact", "memory", "experiments", "graph", "check", "verify", "course", "platforms"]


def sized(device, real, small):
    return real if device == "cuda" else small


def hamlet(device):
    return tasks.bundled("hamlet", 128, **sized(device, {"width": 1024, "depth": 12, "context": 512}, {"context": 32}))


def sweep(device):
    """Time and the allocator's peak against the micro-batch size."""
    sizes = sized(device, [1, 2, 4, 8, 16, 32, 64, 128], [1, 4, 16])
    options = {"batch_size": sizes[-1], "micro_batch_sizes": sizes, "measure": ["memory", "time"], "repeats": 2}
    yield from rows_of(experiments.sweep(hamlet(device), ["accumulate"], device=device, **options))


def three_loops(device):
    schemes = ["big_batch", "sum_then_backward", "accumulate"]
    options = {"batch_size": sized(device, 64, 16), "micro_batch_size": 4, "measure": ["memory"]}
    yield from rows_of(accumlab.compare(hamlet(device), schemes, device=device, **options))


def rows_of(result):
    yield "result", result.as_document()
    yield from (("failures", row.failure) for row in result.rows if row.failure and not row.out_of_memory)


def leak(device):
    """On a GPU each step keeps about a fortieth of the card, so the leak ends by running out of memory."""
    options = {"steps": 12, "limit": 2e6, "width": 64}
    if device == "cuda":
        bytes_a_sample = 16 * 256 * 6 * 4  # weeks × width × the tensors that an LSTM saves × float32
        samples = torch.cuda.get_device_properties().total_memory // (40 * bytes_a_sample)
        options = {"steps": 100, "width": 256, "batch_size": samples}
    result = experiments.leak(device=device, **options)
    yield "result", result.as_document()
    if not any(row.failure for row in result.rows):
        yield "failures", "the leak did not run out of memory"


def float16(device):
    """The share of float32's gradient that float16 turns into zeros, by the divisor and the loss scale."""
    task = hamlet(device)
    model, batch = task.model.to(device), [part.to(device) for part in task.collate(task.samples[:8])]

    def gradient(factor, half):
        model.zero_grad()
        with torch.autocast(device, torch.float16, enabled=half):
            loss = task.loss_fn(model, batch)
        (loss * factor).backward()
        return experiments.gradient_of(model) / factor

    whole = gradient(1, half=False)
    for divisor in (1, 64, 4096):
        for scale in (1, 1024):
            half = gradient(scale / divisor, half=True)
            lost, error = (half[whole != 0] == 0).double().mean().item(), experiments.gradient_error(half, whole)
            yield "rows", {"divisor": divisor, "scale": scale, "lost": lost, "error": error}


def fit(device):
    """A forecast against a real step: the allocator's peak on a GPU, and track_memory's on a CPU."""
    shape = sized(device, (1024, 12, 1024, 32000), (64, 2, 64, 500))
    for autocast in (None, torch.bfloat16):
        plan = experiments.forecast_transformer(*shape, autocast=autocast, device=device)
        for size in (2, 8):
            if device == "cuda":
                torch.cuda.reset_peak_memory_stats()
            with accumlab.track_memory(device) as trace, torch.device(device):
                train_two_steps(models.Transformer(*shape), torch.zeros(size, shape[2], dtype=torch.long), autocast)
            measured, forecast = trace.allocator_peak_bytes or trace.peak_bytes, plan.peak_bytes(size)
            row = {"autocast": bool(autocast), "micro_batch_size": size, "forecast": forecast, "measured": measured}
            yield "rows", row
            if abs(forecast / measured - 1) > 0.1:
                yield "failures", f"a forecast is more than 10% off: {row}"


def train_two_steps(model, tokens, autocast):
    optimizer = adamw(model.parameters())
    for micro_batch in range(4):
        with torch.autocast(tokens.device.type, autocast, enabled=bool(autocast)):
            loss = tasks.class_loss(model, (tokens, tokens))
        loss.backward()
        if micro_batch % 2:
            optimizer.step()
            optimizer.zero_grad()


def stand_in_for(names, **attributes):
    missing = [name for name in names if importlib.util.find_spec(name.partition(".")[0]) is None]
    sys.modules.update({name: MagicMock(__spec__=ModuleSpec(name, None), **attributes) for name in missing})
    return missing


def run_tests(folder, device):
    import pytest

    said = []

    class Listener:
        def pytest_runtest_logreport(self, report):
            if report.failed or report.when == "call":
                said.append(("failures" if report.failed else report.outcome, outcome_of(report)))

        def pytest_collectreport(self, report):
            if report.failed:
                is_missing = "ModuleNotFoundError" in report.longreprtext
                said.append(("skipped" if is_missing else "failures", outcome_of(report)))

    def outcome_of(report):
        return f"{report.nodeid}: {report.longreprtext[-600:]}" if report.failed else report.nodeid

    stand_in_for(["hypothesis"], given=lambda *_, **__: pytest.mark.skip(reason="needs hypothesis"))
    marks = sized(device, "cuda and not slow", "not slow")
    pytest.main([f"tests/{folder}", "-m", marks, "-q", "--tb=short", "--continue-on-collection-errors"], [Listener()])
    yield from said


def check_cases(pattern, device):
    """Each script makes its tensors on the device. It runs in a fork, so this process must not start CUDA."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    importlib.import_module("torch._dynamo")  # which every optimizer would import again
    from tests.check import run_cases

    run_as_main = run_cases.run_as_main
    run_cases.run_as_main = lambda script: (torch.set_default_device(device), run_as_main(script))[1]
    for script in sorted((ROOT / "tests/check/cases").glob(f"{pattern}/*.py")):
        if run_cases.needs(script) or run_cases.has_ranks(script):
            yield "skipped", f"{script.name} needs a framework or two ranks"
            continue
        result = run_cases.check(script)
        if sorted((found["line"], found["kind"]) for found in result["findings"]) == run_cases.expected(script):
            yield "passed", script.name
        else:
            yield "failures", f"{script.name}: {result['output'][-600:]}"


def verify_reports(device):
    def run(script, arguments):
        sys.argv = [str(script), *arguments]
        with torch.device(device):
            runpy.run_path(str(script), run_name="__main__")

    folder = ROOT / "tests/check/reports"
    cases = json.loads((folder / "cases.json").read_text())
    cases = [case for case in cases if case["whole_args"] and case["shows_in"] and case["ranks"] == 1]
    for case in sized(device, cases, cases[:2]):
        for twin, truth in {"faulty": "different", "fixed": "same"}.items() if not case["needs"] else ():
            script = folder / twin / f"{case['name']}.py"
            result = accumlab.verify(*(partial(run, script, case[key]) for key in ("whole_args", "split_args")))
            if result.verdict == truth:
                yield "passed", f"{twin}/{script.name}"
            else:
                yield "failures", f"{twin}/{script.name} should be {truth}: {repr(result)[:600]}"


def run_lesson(path, device):
    """A magic's cell runs as plain code, a panel draws once, and a cell that lacks a library is skipped."""
    missing = stand_in_for(JUPYTER)
    from accumlab import course

    for name in missing:  # matplotlib would take it for a running IPython
        del sys.modules[name]
    course.panel = lambda draw, *_, **__: draw()
    os.chdir(path.parent)
    sys.modules["__main__"] = types.ModuleType("__main__")
    names = vars(sys.modules["__main__"])
    for number, cell in enumerate(json.loads(path.read_bytes())["cells"]):
        if cell["cell_type"] != "code" or "exercise" in cell["metadata"].get("tags", ()):
            continue
        try:
            exec(re.sub(r"(?m)^%.*", "", "".join(cell["source"])), names)
        except Exception as error:
            if isinstance(error, ImportError | NameError):  # the second follows from the first
                yield "skipped", f"cell {number}: {error}"
            else:
                yield "failures", f"cell {number}: {traceback.format_exc()[-600:]}"
        else:
            yield "passed", number


EXPERIMENTS = {function.__name__: function for function in (sweep, three_loops, leak, float16, fit)}


def checks(device):
    lessons = sorted((ROOT / "notebooks").glob(sized(device, "[0-9]*.ipynb", "00*.ipynb")))
    patterns = sized(device, ["[a-f]*", "[g-l]*", "[m-q]*", "r*", "[s-z]*"], ["stale-grad"])
    return {
        **{f"tests {name}": partial(run_tests, name) for name in sized(device, CUDA_TESTS, ["memory"])},
        **{f"check {pattern}": partial(check_cases, pattern) for pattern in patterns},
        "verify": verify_reports,
        **{f"lesson {path.name[:2]}": partial(run_lesson, path) for path in lessons},
    }


def main(name, device, file):
    part = {}
    for key, value in {**EXPERIMENTS, **checks(device)}[name](device):
        part[key] = value if key == "result" else [*part.get(key, []), value]
        write_json(file, part)


if __name__ == "__main__":
    main(*sys.argv[1:])
