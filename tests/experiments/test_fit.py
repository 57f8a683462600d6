import pytest
import torch
import torch.nn.functional as F
from torch import nn

from accumlab import track_memory
from accumlab.experiments import forecast, forecast_transformer, models, tasks
from accumlab.experiments.fit import adamw


def tokens(n):
    return torch.zeros(n, 64, dtype=torch.long), torch.zeros(n, 64, dtype=torch.long)


def squares(model, batch):
    return model(batch).square().mean()


CASES = {
    "transformer": (lambda: models.Transformer(64, 3, 64, 500), tokens, tasks.class_loss),
    "wide transformer": (lambda: models.Transformer(256, 2, 64, 500), tokens, tasks.class_loss),
    "torch's layer": (
        lambda: nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True),
        lambda n: torch.ones(n, 128, 64),
        squares,
    ),
    "convolutions": (models.segmenter, lambda n: torch.ones(n, 1, 32, 32), squares),
    "mlp": (lambda: models.mlp(256, 4), lambda n: torch.ones(n, 64), squares),
}


@pytest.mark.parametrize("size", [1, 4, 19])
@pytest.mark.parametrize("name", CASES)
def test_within_five_percent_of_a_real_step(name, size, device):
    make_model, make_batch, loss_fn = CASES[name]
    with track_memory(device) as trace, device:
        model = make_model()
        optimizer = adamw(model.parameters())
        for _ in range(2):
            for _ in range(2):
                batch = make_batch(size)
                loss_fn(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert forecast(*CASES[name]).peak_bytes(size) == pytest.approx(trace.peak_bytes, rel=0.05)


def test_billions_of_parameters_and_the_largest_micro_batch():
    attention = F.scaled_dot_product_attention
    plan = forecast_transformer(4096, 12)
    assert plan.parameters > 2e9 and F.scaled_dot_product_attention is attention
    assert (plan.weight_bytes, plan.gradient_bytes, plan.optimizer_bytes) == tuple(
        n * plan.parameters for n in (4, 4, 8)
    )
    largest = plan.largest_micro_batch(80e9)
    assert plan.peak_bytes(largest) <= 80e9 < plan.peak_bytes(largest + 1)
    assert plan.largest_micro_batch(24e9) == 0 and sum(plan.parts(3).values()) == plan.peak_bytes(3)


def test_what_meta_cannot_run_is_explained():
    with pytest.raises(ValueError, match=r"no \.item\(\)"):
        forecast(models.mlp, lambda n: torch.ones(n, 64), lambda m, b: m(b).mean() * b.sum().item())
    with pytest.raises(ValueError, match="must give n samples"):
        forecast(models.mlp, lambda n: torch.ones(4, 64), squares)
