"""A grader for each exercise. Each raises `Wrong`, or returns a sentence on what the right answer achieved."""

from . import accumulating, coupled, engine, graphs, language_models, noise, puzzles, ranks, training_loops

_MODULES = (accumulating, graphs, coupled, training_loops, ranks, noise, language_models, engine, puzzles)
EXERCISES = {name: check for module in _MODULES for name, check in module.EXERCISES.items()}
