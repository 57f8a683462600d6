"""Tasks, schemes, and measurements of one against the other."""

from accumlab.experiments import data, models, schemes, tasks
from accumlab.experiments.comparing import compare, sweep
from accumlab.experiments.fit import Forecast, forecast, forecast_transformer
from accumlab.experiments.gradients import gradient_error, gradient_of
from accumlab.experiments.graph_leak import leak
from accumlab.experiments.results import Comparison, Leak, LeakRow, Row, load
from accumlab.experiments.tasks import Task
from accumlab.experiments.workers import Workers

__all__ = [
    "Comparison",
    "Forecast",
    "Leak",
    "LeakRow",
    "Row",
    "Task",
    "Workers",
    "compare",
    "data",
    "forecast",
    "forecast_transformer",
    "gradient_error",
    "gradient_of",
    "leak",
    "load",
    "models",
    "schemes",
    "sweep",
    "tasks",
]
