"""start.py's decisions. The real install is what CI does on every run."""

import importlib.util
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


class Machine:
    """Stands in for .venv and pip."""

    def __init__(self):
        self.has, self.ran, self.interrupt_at = set(), [], None

    def works(self, *arguments):
        command = " ".join(arguments)
        return ("course" if "jupyterlab" in command else "torch" if "torch" in command else "venv") in self.has

    def step(self, what, *command):
        kinds = {"venv": "venv", "torch==2.13.0": "torch", "--editable": "course", "-c": "repair"}
        self.ran.append(next(kind for word, kind in kinds.items() if word in command))
        if self.ran[-1] == self.interrupt_at:
            raise KeyboardInterrupt
        self.has.add(self.ran[-1])


@pytest.fixture
def start(tmp_path):
    for name in ("start.py", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    spec = importlib.util.spec_from_file_location("start", tmp_path / "start.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.machine = Machine()
    module.works, module.step, module.hand_over = module.machine.works, module.machine.step, lambda *words: words
    return module


def test_a_second_start_installs_nothing_until_the_requirements_change(start):
    assert start.main(["--no-browser"]) == ("-m", "accumlab", "lab", "notebooks", "--no-browser")
    start.main([])
    assert start.machine.ran == ["venv", "torch", "course"]
    assert start.main(["test", "-x"]) == ("-m", "pytest", "-n2", "--dist=loadfile", "-x")
    start.main(["test"])
    (start.ROOT / "pyproject.toml").write_text("changed")
    start.main([])
    assert start.machine.ran[3:] == ["course", "course"]


@pytest.mark.parametrize("stage", ["venv", "torch", "course"])
def test_an_interrupted_install_is_taken_up_again(start, stage):
    start.machine.interrupt_at = stage
    with pytest.raises(KeyboardInterrupt):
        start.main([])
    start.machine.interrupt_at = None
    start.main([])
    assert start.machine.has >= {"venv", "torch", "course"} and start.machine.ran.count(stage) == 2
    assert not start.UNFINISHED.exists()


def test_the_users_own_torch_stands(start):
    start.machine.has = {"venv", "torch"}
    start.main([])
    assert start.machine.ran == ["course"]


def test_an_unknown_command_installs_nothing(start, capsys):
    assert start.main(["tset"]) == 2 and start.machine.ran == [] and "choose from test" in capsys.readouterr().out
