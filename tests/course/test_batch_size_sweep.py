"""The race's stacked runs, and the stored sweep, are what training one model at a time gives."""

import runpy

import pytest
import torch
import torch.nn.functional as F

from accumlab import course
from accumlab._files import bundled
from accumlab.experiments import data, models


@pytest.mark.parametrize(("kind", "rates"), [(torch.optim.SGD, [0.1, 0.5]), (torch.optim.Adam, [0.003, 0.02])])
def test_each_raced_run_is_an_ordinary_training(kind, rates):
    race = course.race(kind, 32, rates, seeds=[3, 4], target=1.0)
    images, labels = data.digits()
    torch.manual_seed(4)
    model, order, curve = models.mlp(32, 1), torch.Generator().manual_seed(4), []
    optimizer = kind(model.parameters(), rates[1])
    for _ in range(race.looks[-1]):
        rows = torch.randint(len(images), (32,), generator=order)
        optimizer.zero_grad()
        F.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()
        curve.append(F.cross_entropy(model(images), labels).item())

    seen = torch.tensor(curve)[race.looks - 1]
    assert torch.allclose(race.losses[:, 1, 1], seen, rtol=1e-3)
    assert race.steps[1, 1] == race.looks[seen <= 1.0][0] and race.best_rate == rates[1]


def test_the_stored_sweep_is_what_its_script_gives():
    script, stored = runpy.run_path(str(bundled("data") / "runs" / "batch_sizes.py")), data.batch_size_sweep()
    assert (tuple(stored["sizes"]), tuple(stored["rates"])) == (script["SIZES"], script["RATES"])
    rule, size, rate = script["RULES"][1], script["SIZES"][-1], script["RATES"][0]
    again = script["held_out_loss"](script["play"](), size, rate, script["beta_2"](rule, size), 1, script["SEQUENCES"])
    assert again == pytest.approx(stored["losses"][rule][-1][0][1], abs=0.01)
