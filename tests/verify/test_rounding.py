"""A difference that the reference also shows against itself is no proof of a mistake."""

import shlex

import accumlab
from accumlab.tools.verifier.commands import verify_commands
from tests.launch.forked import programs_in_forks
from tests.verify.programs import touchy
from tests.verify.test_commands import PROGRAMS, PYTHON


def test_magnified_rounding_is_undecided():
    result = accumlab.verify(lambda: touchy.train(False), lambda: touchy.train(True), steps=1)
    assert result.errors[0] > 0.01 and result.verdict == "undecided" and "float64" in result.reason


def test_a_mistake_in_the_same_layers_of_a_tame_model_is_still_different():
    result = accumlab.verify(lambda: touchy.train(False, 1), lambda: touchy.train(True, 1, mistake=2), steps=1)
    assert result.verdict == "different"


def test_a_command_is_run_again_for_it():
    command, roles = f"{PYTHON} {shlex.quote(str(PROGRAMS / 'touchy.py'))}", []
    with programs_in_forks():
        result = verify_commands(command, f"{command} otherwise", 1, None, say=roles.append)
    assert "the reference again" in roles[-2] and "magnifies rounding" in result.reason
