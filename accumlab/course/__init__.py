"""What the lessons import: set-up, charts, slider panels, the step-through player and the exercise grader."""

from accumlab._charts import Scale
from accumlab.course import panes, spreads
from accumlab.course.batch_size_sweep import race
from accumlab.course.charts import bars, images, lines, weights
from accumlab.course.display import on_a_gpu, raises, show_dot, start, table
from accumlab.course.figure_cache import side_by_side
from accumlab.course.grading import Grade, grade
from accumlab.course.panels import Panel, panel
from accumlab.course.playgrounds import playground
from accumlab.memory.plot import plot_traces as memory
from accumlab.player import Frame, Steps, step_through

__all__ = [
    "Frame",
    "Grade",
    "Panel",
    "Scale",
    "Steps",
    "bars",
    "grade",
    "images",
    "lines",
    "memory",
    "on_a_gpu",
    "panel",
    "panes",
    "playground",
    "race",
    "raises",
    "show_dot",
    "side_by_side",
    "spreads",
    "start",
    "step_through",
    "table",
    "weights",
]
