"""What the lessons import: set-up, charts, slider panels and the exercise grader."""

from accumlab.course.charts import bars, images, lines, memory, memory_budget, weights
from accumlab.course.grading import Grade, grade
from accumlab.course.panels import Panel, panel
from accumlab.course.showing import raises, show_dot, start, table

__all__ = [
    "Grade",
    "Panel",
    "bars",
    "grade",
    "images",
    "lines",
    "memory",
    "memory_budget",
    "panel",
    "raises",
    "show_dot",
    "start",
    "table",
    "weights",
]
