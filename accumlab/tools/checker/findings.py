"""The kinds of mistake, the findings and fixes that name them, and what is said where the checker can't tell."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

from accumlab.tools.report import (
    LESSON_01,
    LESSON_02,
    LESSON_03,
    LESSON_05,
    LESSON_06,
    LESSON_07,
    LESSON_08,
    LESSON_09,
    Finding,
)
from accumlab.trace.places import Framework, Place

# kind: (severity, lesson). An error is wrong whatever the author meant; a warning can be a choice.
KINDS = {
    "graph-freed": ("error", LESSON_01),
    "inplace-modified": ("error", LESSON_05),
    "graph-leak": ("error", LESSON_05),
    "double-counted": ("error", LESSON_02),
    "stale-grad": ("error", LESSON_02),
    "lost-grad": ("error", LESSON_02),
    "scaler-misuse": ("error", LESSON_07),
    "unsynced-grad": ("error", LESSON_08),
    "nonfinite-grad": ("error", LESSON_07),
    "stale-autocast": ("error", LESSON_07),
    "foreign-grad": ("warning", LESSON_02),
    "leftover-grad": ("warning", LESSON_03),
    "misscaled-loss": ("warning", LESSON_03),
    "uneven-weighting": ("warning", LESSON_03),
    "batchnorm-split": ("warning", LESSON_06),
    "misplaced-clip": ("warning", LESSON_07),
    "scheduler-per-microbatch": ("warning", LESSON_07),
    "low-precision-sum": ("warning", LESSON_07),
    "coupled-split": ("warning", LESSON_09),
}

ACCELERATE, LIGHTNING, TRAINER = Framework.ACCELERATE, Framework.LIGHTNING, Framework.TRAINER


def require_kinds(names: Iterable[str]) -> frozenset[str]:
    """Return the kinds that a user has asked to ignore. One name may hold several, with commas between."""
    kinds = frozenset(kind for name in ([names] if isinstance(names, str) else names) for kind in name.split(","))
    if unknown := sorted(kinds - KINDS.keys()):
        raise ValueError(f"can't ignore {unknown[0]!r}: the kinds are {', '.join(KINDS)}")
    return kinds


class Section(Enum):
    """Where in a lesson a mistake is shown, if that isn't the lesson's main subject."""

    SUM = LESSON_03, "A sum divided by a count"
    TERMS = LESSON_03, "One term of several"
    LAST_WINDOW = LESSON_03, "The last window"
    SCHEDULE = LESSON_07, "The schedule"
    AVERAGE = LESSON_07, "An average of the weights"
    SKIPPED = LESSON_07, "A skipped window must still be cleared"
    AUTOCAST = LESSON_07, "Autocast must end before the step"
    HALF_SUM = LESSON_07, "Keep the sum in float32"
    RANKS = LESSON_08, "The fixes"
    UNSYNCED = LESSON_08, "Ranks that never meet"
    CACHE = LESSON_09, "The fix"


@dataclass(frozen=True)
class NotChecked:
    """Something that could not be judged. One is enough to keep a run from being called clean."""

    what: str
    why: str
    kinds: tuple[str, ...] = ()  # the mistakes that it may hide. Ignoring all of them waives it, if there are any

    def __str__(self) -> str:
        return f"{self.what}: {self.why}"


def finding(
    kind: str, place: Place, message: str, fix: str, clock: int = 0, lesson: Section | str | None = None
) -> Finding:
    """Make a finding. `clock` is that of the event which shows it, and the report's picture is drawn around that.

    Pass `lesson` to point to a `Section`, or to another lesson than the kind's usual one.
    """
    file, cell = place.resolved()
    severity, usual = KINDS[kind]
    name, section = lesson.value if isinstance(lesson, Section) else (lesson or usual, "")
    return Finding(kind, severity, file, place.line, message, fix, name, place.source(), cell, clock, section)


class Fix(Enum):
    """A fix that depends on the framework, which may do some of the dividing, clearing and stepping itself.

    Each has its words for plain PyTorch (under None), and for the frameworks in which they differ.
    """

    DIVIDE = {
        None: "divide each loss once by its own window's length, here {length}",
        TRAINER: "the Trainer leaves the dividing to a model whose forward takes **kwargs, and to a compute_loss_func: "
        "divide the summed loss by num_items_in_batch there, or for a model set "
        "trainer.model_accepts_loss_kwargs = False",
    }
    DIVISOR_OR_STEP = {
        None: "each loss is divided by {divisor}, and a step takes {length} of them. If {length} is the window that "
        "you want, divide by {length} instead. If {divisor} is, step only once in {divisor} micro-batches",
    }
    STEP_AS_SET = {
        None: "the framework divides each loss by {divisor}, but a step takes {length} of them: let it do the "
        "stepping, and don't rescale the loss",
        ACCELERATE: "Accelerate divides each loss by {divisor}, but a step takes {length} of them. Enter "
        "accelerator.accumulate exactly once for each batch, with all your models as its arguments, and step inside "
        "it. Don't rescale the loss",
    }
    DIVIDE_ONCE = {
        None: "divide each loss only once by the window's length, here {length}",
        ACCELERATE: "remove your own division: accelerator.backward divides by gradient_accumulation_steps already",
        LIGHTNING: "remove your own division: Lightning divides by accumulate_grad_batches already",
        TRAINER: "remove your own division: the Trainer divides by gradient_accumulation_steps already",
    }
    UNDO_DIVISION = {
        None: "the window's total is in the divisor already, so don't divide by its length, {length}, as well",
        ACCELERATE: "multiply the loss by gradient_accumulation_steps, which accelerator.backward divides it by",
        LIGHTNING: "multiply the loss by self.trainer.accumulate_grad_batches, which Lightning divides it by",
        TRAINER: "multiply the loss by self.current_gradient_accumulation_steps, which the Trainer divides it by",
    }
    SHORT_WINDOW = {
        None: "divide each loss once by its own window's length, here {length}",
        ACCELERATE: "accelerator.backward divides by the full gradient_accumulation_steps: in the short window, "
        "multiply each loss by {factor}, or make the number of batches a multiple of it",
        LIGHTNING: "Lightning divides by the full accumulate_grad_batches: in the short window, multiply each loss "
        "by {factor}, or make the number of batches a multiple of it",
    }
    WEIGHT_BY_COUNT = {
        None: "weight each micro-batch's mean loss by its count over the window's total count, and by nothing else",
        ACCELERATE: "multiply each mean loss by count * gradient_accumulation_steps / the window's total count; "
        "accelerator.backward does the dividing",
        LIGHTNING: "return the mean loss * count * accumulate_grad_batches / the window's total count; "
        "Lightning does the dividing",
        TRAINER: "give the Trainer a compute_loss_func that returns the summed loss / num_items_in_batch, "
        "which must be the window's total of what your loss counts",
    }
    CLEAR_ONCE = {
        None: "clear once a window: after the step, or before the window's first backward",
        ACCELERATE: "call optimizer.zero_grad() after optimizer.step(); inside accelerator.accumulate, the prepared "
        "optimizer skips both until the window ends",
        LIGHTNING: "remove this call: Lightning clears once a window by itself",
        TRAINER: "remove this call: the Trainer clears once a window by itself",
    }
    CLIP_ONCE = {
        None: "clip once, between the window's last backward and the step",
        ACCELERATE: "between backward and the step, call accelerator.clip_grad_norm_ if accelerator.sync_gradients",
        LIGHTNING: "remove this call, and set Trainer(gradient_clip_val=...)",
        TRAINER: "remove this call, and set TrainingArguments(max_grad_norm=...)",
    }
    SCHEDULE_ONCE = {
        None: "step the scheduler only when the optimizer steps, and size it in optimizer steps",
        ACCELERATE: "pass the scheduler to accelerator.prepare, which steps it once a window, and size it in "
        "optimizer steps",
        LIGHTNING: 'remove this call, and return the scheduler from configure_optimizers with "interval": "step"',
        TRAINER: "remove this call: the Trainer steps the scheduler once a window by itself",
    }
    AVERAGE_ONCE = {
        None: "update the average only after the optimizer steps",
        ACCELERATE: "update the average only if accelerator.sync_gradients",
        LIGHTNING: "update the average only when trainer.global_step has gone up, as in on_before_zero_grad",
        TRAINER: "update the average in a TrainerCallback's on_step_end",
    }

    def under(self, framework: Framework | None, **numbers: object) -> str:
        return self.value.get(framework, self.value[None]).format(**numbers)
