import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from accumlab import track_memory
from accumlab.experiments import forecast, forecast_transformer, models, pretrained, tasks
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
    assert forecast(*CASES[name], device="cuda" if device.type == "cuda" else "cpu").peak_bytes(size) == pytest.approx(
        trace.peak_bytes, rel=0.05
    )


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
    with pytest.raises(ValueError, match=r"as \.item\(\) and"):
        forecast(models.mlp, lambda n: torch.ones(n, 64), lambda m, b: m(b).mean() * b.sum().item())
    with pytest.raises(ValueError, match="must give n samples"):
        forecast(models.mlp, lambda n: torch.ones(4, 64), squares)


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers", reason="needs the peers extra")


def config_of(transformers, name):
    sizes = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    if name == "bert":
        return transformers.BertConfig(**sizes, num_attention_heads=4, architectures=["BertForSequenceClassification"])
    if name == "gpt2":
        return transformers.GPT2Config(vocab_size=100, n_embd=32, n_layer=2, n_head=4)
    return transformers.AutoConfig.for_model(name, **sizes, num_attention_heads=4, num_key_value_heads=2)


def measured_peak(make_model, make_batch, size, autocast=None, device="cpu"):
    with track_memory(device) as trace, torch.device(device):
        model = make_model()
        optimizer = adamw(model.parameters())
        for _ in range(2):
            for _ in range(2):
                with torch.autocast(str(device), autocast, enabled=bool(autocast)):
                    loss = model(**make_batch(size)).loss
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return trace.peak_bytes


SETTINGS = [
    {},
    {"checkpointing": True, "dtype": torch.bfloat16},
    {"frozen": ["*.0.*"]},
    {"autocast": torch.bfloat16},
    {"autocast": torch.bfloat16, "checkpointing": True},
    {"lora": 4, "dtype": torch.bfloat16},
    {"lora": 4, "autocast": torch.bfloat16},
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("settings", SETTINGS, ids=" ".join)
@pytest.mark.parametrize("name", ["llama", "bert", "gpt2", "mixtral"])
def test_a_transformers_config_is_close_to_a_real_step(transformers, name, settings, device):
    config = config_of(transformers, name)

    def make_model():
        model = pretrained.model_of(config).to(settings.get("dtype", torch.float32))
        if "checkpointing" in settings:
            model.activation_checkpointing_enable()
        for key, parameter in model.named_parameters():
            parameter.requires_grad_("frozen" not in settings or ".0." not in key)
        if "lora" in settings:
            peft = pytest.importorskip("peft", reason="needs the peers extra")
            return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
        return model

    def make_batch(size):
        tokens, mask = torch.randint(100, (size, 96)), (torch.arange(96) < 70).long().repeat(size, 1)
        return {"input_ids": tokens, "attention_mask": mask, "labels": tokens[:, 0] % 2 if name == "bert" else tokens}

    measured = measured_peak(make_model, make_batch, 5, settings.get("autocast"), device)
    plan = forecast(config, context=96, device=device.type, **settings)
    assert plan.peak_bytes(5) == pytest.approx(measured, rel=0.1 if "autocast" in settings else 0.05)


def test_the_context_is_no_longer_than_the_model_has_positions(transformers):
    config = config_of(transformers, "bert")
    assert forecast(config).peak_bytes(4) == forecast(config, context=512).peak_bytes(4)
    with pytest.raises(ValueError, match="512 positions, and no room for a context of 513"):
        forecast(config, context=513)


def test_dropout_rules_out_fused_attention_only_on_a_cpu(transformers):
    on_cpu, on_cuda = (forecast(config_of(transformers, "gpt2"), device=name).peak_bytes(2) for name in ("cpu", "cuda"))
    assert on_cpu > 2 * 2 * 4 * 1024 * 1024 * 4 > on_cuda  # layers × samples × heads × tokens × tokens × bytes


def test_a_real_model_keeps_its_weights_and_a_mask_that_hides_nothing_costs_less(transformers):
    def make_batch(size):
        tokens = torch.tensor([[1] * 96] * size)
        return {"input_ids": tokens, "attention_mask": tokens, "labels": tokens}

    model = pretrained.model_of(config_of(transformers, "llama")).eval()
    before = copy.deepcopy((model.state_dict(), torch.get_rng_state()))
    peak = forecast(model, make_batch).peak_bytes(5)
    assert peak < 0.9 * forecast(model, context=96, frozen="*.norm.*").peak_bytes(5)
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    assert not model.training and all(parameter.requires_grad for parameter in model.parameters())
    assert peak == pytest.approx(measured_peak(lambda: copy.deepcopy(model).train(), make_batch, 5), rel=0.05)


def test_a_value_that_the_weights_have_touched_is_not_guessed():
    def loss_fn(model, batch):
        total = torch.zeros(10, device=batch.device)
        assert not total.any()
        total[:5] += model(batch)[0, :5]
        return total.sum() if total.any() else None

    with pytest.raises(ValueError, match="doesn't run on the meta device"):
        forecast(models.mlp, lambda n: torch.ones(n, 64), loss_fn)


def test_autocast_inside_the_loss_counts_as_the_option_does():
    case = models.mlp, lambda n: torch.ones(n, 64)
    inside = forecast(*case, torch.autocast("cpu")(squares)).peak_bytes(999)
    assert inside == forecast(*case, squares, autocast=torch.bfloat16).peak_bytes(999)
    assert inside < forecast(*case, squares).peak_bytes(999)


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "pass make_batch"), ({"checkpointing": True}, "Transformers"), ({"frozen": "x"}, "0.weight")]
    + [({"frozen": "*"}, "unfreeze")],
)
def test_bad_options_name_the_way_out(options, message):
    with pytest.raises(ValueError, match=message):
        forecast(models.mlp, **options)


def test_a_models_name_on_the_hub_gives_its_config(tmp_path, monkeypatch):
    """The Hub's cache on disk stands in for the Hub."""
    transformers = pytest.importorskip("transformers", reason="python3 start.py install peers")
    repository, commit = tmp_path / "models--someone--tiny", "0" * 40
    transformers.GPT2Config(n_layer=3).save_pretrained(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert pretrained.read_config("someone/tiny").n_layer == 3
    with pytest.raises(ValueError, match="can't read someone/else"):
        pretrained.read_config("someone/else")
