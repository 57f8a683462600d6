"""A checker for each exercise. It raises `Wrong`, or returns a line on what the right answer achieved."""

from accumlab.course.exercises import (
    batchnorm,
    checking,
    coupled,
    grads,
    graphs,
    leaks,
    memory,
    precision,
    ranks,
    scaling,
)

__all__ = ["EXERCISES"]

EXERCISES = {
    name: check
    for module in (graphs, grads, scaling, memory, leaks, batchnorm, precision, ranks, coupled, checking)
    for name, check in module.EXERCISES.items()
}
