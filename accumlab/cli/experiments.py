"""`accumlab compare`, `leak`, `show` and `fit`."""

import argparse
import inspect
import runpy
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from accumlab import _device, experiments
from accumlab._text import format_bytes
from accumlab.cli.options import add_json, plot_file, positive, positives, require_replaceable, save_plot, size_in_bytes
from accumlab.experiments import Comparison, Forecast, Leak, Task, tasks
from accumlab.experiments.bench import PRECISIONS

TASK_SIZE_OPTIONS = {
    "width": "the model's width",
    "depth": "its number of layers",
    "context": "hamlet: the most characters a speech",
    "size": "nuclei: a patch's side, up to 512",
}
TASK_MODULE = "_accumlab_task"
DEFAULT_SHAPE = {"width": 2048, "depth": 24, "vocabulary": 32000}


def add_commands(commands: Any) -> None:
    compare = commands.add_parser("compare", help="measure schemes against the big batch")
    add = compare.add_argument
    add("task", metavar="TASK", help=f"{', '.join(tasks.BUNDLED)}, or file.py:function giving a Task")
    add("--batch-size", type=positive, default=64, metavar="N", help="default: %(default)s")
    sizes = "one size, or several for a sweep, such as 1,4,16 (default: 8)"
    add("--micro-batch-size", type=positives, nargs="+", metavar="N", help=sizes)
    add("--schemes", type=lambda text: text.split(","), metavar="A,B", help="default: all that apply")
    add("--precision", choices=PRECISIONS, help="the last two use autocast (default: the model's)")
    for name, text in TASK_SIZE_OPTIONS.items():
        add(f"--{name}", type=positive, metavar="N", help=text)
    add("--batchnorm", action="store_true", default=None, help="digits: add BatchNorm layers")
    add("--dropout", action=argparse.BooleanOptionalAction, help="for the errors too (default: no)")
    compare.set_defaults(run=run_compare)

    leaking = commands.add_parser("leak", help="measure the retained-graph leak, step by step")
    for name, default in (("steps", 100), ("width", 32), ("batch-size", 8)):
        leaking.add_argument(f"--{name}", type=positive, default=default, metavar="N", help="default: %(default)s")
    leaking.set_defaults(run=run_leak)

    show = commands.add_parser("show", help="print a saved result")
    show.add_argument("file", metavar="FILE")
    show.set_defaults(run=lambda options: _print_and_save(experiments.load(options.file), options), json=None)

    for kind, parser in {"compare": compare, "leak": leaking}.items():
        parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:N or mps (default: the best there is)")
        parser.add_argument("--limit", type=size_in_bytes, metavar="SIZE", help="pretend to have this memory, as 500MB")
        add_json(parser, kind)
    for parser in (compare, leaking, show):
        parser.add_argument("--plot", type=plot_file, metavar="FILE", help="save its plot: .png, .svg or .pdf")

    fit = commands.add_parser("fit", help="predict whether a transformer's training step fits a card, without one")
    add = fit.add_argument
    add("--memory", type=size_in_bytes, default="80GiB", metavar="SIZE", help="default: %(default)s")
    add("config", nargs="?", metavar="MODEL", help="a name on the Hugging Face Hub, a config.json, or its folder")
    for name, default in DEFAULT_SHAPE.items():
        add(f"--{name}", type=positive, metavar="N", help=f"without MODEL; default: {default}")
    add("--context", type=positive, metavar="N", help="tokens a sample (default: 1024, or all that it has)")
    add("--lora", type=positive, metavar="RANK", help="train only LoRA adapters; it needs PEFT")
    add("--lora-targets", nargs="+", metavar="LAYER", help="default: all linear layers")
    add("--autocast", choices=("bfloat16", "float16"), help="mixed precision")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="default: %(default)s")
    add("--checkpointing", action="store_true", help="with MODEL: checkpoint each layer")
    add("--frozen", action="append", metavar="PATTERN", help="parameters not to train, as '*.layers.[0-7].*'")
    add("--dtype", choices=("float32", "bfloat16"), default="float32", help="of the weights")
    fit.set_defaults(run=run_fit)


def run_compare(options: argparse.Namespace) -> int:
    _device.resolve(options.device, float64=options.precision == "float64")  # fail before building a large model
    sizes = [size for group in options.micro_batch_size or [[min(8, options.batch_size)]] for size in group]
    model_options = _given(options, *TASK_SIZE_OPTIONS, "batchnorm")
    try:
        task = _load_task(options.task, options.batch_size, model_options)
        result = experiments.sweep(
            task,
            options.schemes,
            batch_size=options.batch_size,
            micro_batch_sizes=sizes,
            device=options.device,
            precision=options.precision,
            limit=options.limit,
            dropout=bool(options.dropout),
            progress=_show_progress,
        )
    except (ValueError, OSError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if _device.is_out_of_memory(error):
            raise ValueError("the model itself doesn't fit in memory; lower --width or --depth") from error
        traceback.print_exc()  # the error may be in the user's code, so show where
        raise ValueError(f"the task {options.task} raised the error above") from error
    return _print_and_save(replace(result, settings={**result.settings, **model_options}), options)


def run_leak(options: argparse.Namespace) -> int:
    settings = {name: getattr(options, name) for name in ("steps", "width", "batch_size", "device", "limit")}
    return _print_and_save(experiments.leak(**settings, progress=_show_progress), options)


def run_fit(options: argparse.Namespace) -> int:
    plan = _forecast(options)
    largest = plan.largest_micro_batch(options.memory)
    verdict = f"micro-batches of up to {largest} fit" if largest else "not even one sample fits"
    print(f"{plan}\n\nIn {format_bytes(options.memory)}, with AdamW, {verdict}.")
    print("Left out: the CUDA context, kernels' workspaces and fragmentation. Leave room for them.")
    return 0


def _forecast(options: argparse.Namespace) -> Forecast:
    shape = _given(options, *DEFAULT_SHAPE)
    settings = _given(options, "context", "frozen", "lora", "lora_targets", "device")
    settings |= {name: getattr(torch, dtype) for name, dtype in _given(options, "dtype", "autocast").items()}
    if options.config is None:
        if options.checkpointing:
            raise ValueError("--checkpointing is for a Transformers model; give its config.json")
        return experiments.forecast_transformer(**{**DEFAULT_SHAPE, **shape}, **settings)
    if shape:
        raise ValueError(f"--{min(shape)} is for the course's own model; with a config, change it in that file")
    return experiments.forecast(options.config, checkpointing=options.checkpointing, **settings)


def _given(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Return those of the named options that have a value."""
    return {name: getattr(options, name) for name in names if getattr(options, name)}


def _load_task(name: str, at_least: int, options: dict[str, Any]) -> Task:
    file, _, function_name = name.rpartition(":")  # from the right, because a Windows path has a colon too
    if name not in tasks.BUNDLED and not file.endswith(".py"):
        raise ValueError(f"unknown task {name!r}; choose from {', '.join(tasks.BUNDLED)}, or give file.py:function")
    function = tasks.BUNDLED[name] if name in tasks.BUNDLED else _load_function(Path(file), function_name)
    try:
        inspect.signature(function).bind(**options)
    except TypeError as error:
        raise ValueError(f"the options don't suit the task {name} ({error}); see `accumlab compare --help`") from None
    if name in tasks.BUNDLED:
        return tasks.bundled(name, at_least, **options)
    task = function(**options)
    if not isinstance(task, Task):
        raise ValueError(f"{name} returned a {type(task).__name__}; it must return an accumlab.Task")
    return replace(task, name=f"{Path(file).name}:{function_name}") if task.name == "custom" else task


def _load_function(file: Path, name: str) -> Any:
    if not file.is_file():
        raise ValueError(f"there is no file {file}; give TASK as file.py:function")
    sys.path.insert(0, str(file.resolve().parent))  # for its sibling imports
    names = runpy.run_path(str(file), run_name=TASK_MODULE)
    if not callable(names.get(name)):
        own = [key for key, value in names.items() if inspect.isfunction(value) and value.__module__ == TASK_MODULE]
        raise ValueError(f"{file} has no function {name!r}; it has {', '.join(own) or 'none'}")
    return names[name]


def _print_and_save(result: Comparison | Leak, options: argparse.Namespace) -> int:
    print(result, flush=True)
    if options.json:
        result.save(require_replaceable(options.json, result.kind))
    if options.plot:
        save_plot(result.plot(), options.plot)
    return 0


def _show_progress(done: int, total: int, what: str) -> None:
    print(f"{done}/{total} {what}", file=sys.stderr, flush=True)
