"""What `accumlab verify` says of unmodified public programs, with its default options and tiny models.

python benchmarks/programs.py [NAME ...]

It needs the `peers` extra, and installs the programs from PyPI into build/programs.
"""

import contextlib
import json
import os
import random
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

import tokenizers
import torch
import transformers

from accumlab.tools.verifier.commands import verify_commands

ENVIRONMENT = Path(__file__).resolve().parents[1] / "build" / "programs"
PYTHON = str(ENVIRONMENT / "bin" / "python")
INSTALLS = [
    ["trl==1.20.0", "jsonargparse[signatures]==4.41.0"],
    ["--no-deps", "litgpt==0.5.13"],  # it pins a Hub client that is too old for Transformers, and needs none here
]
WORDS = "the a cat dog sat ran on under mat tree red blue big small and then".split()  # noqa: SIM905

TRL = "--model_name_or_path llama --output_dir out --use_cpu --report_to none --learning_rate 1e-3"
TRL += " --per_device_train_batch_size {micro_batch} --gradient_accumulation_steps {accum}"
SFT = f"-m trl.scripts.sft {TRL} --dataset_name texts"
LITGPT = "-m litgpt finetune_lora pythia --data JSON --data.json_path instructions --data.num_workers 0 --out_dir out"
LITGPT += " --precision bf16-mixed --train.epochs 2 --train.global_batch_size 32 --train.micro_batch_size {micro_batch}"
# The arguments to Python, and the true verdict.
PROGRAMS = {
    "trl-sft": (f"{SFT} --bf16 false", "same"),
    "trl-sft-lora": (f"{SFT} --bf16 false --use_peft", "same"),
    "trl-sft-bfloat16": (f"{SFT} --bf16 true --dtype bfloat16", "same"),
    "trl-dpo": (f"-m trl.scripts.dpo {TRL} --dataset_name pairs", "different"),
    "litgpt-lora": (LITGPT, "different"),
}


def install():
    """The new environment sees this one's packages, so that torch is not downloaded again."""
    venv.create(ENVIRONMENT, with_pip=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": ENVIRONMENT}))
    (packages / "outer.pth").write_text(sysconfig.get_path("purelib"))
    for arguments in INSTALLS:
        subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", *arguments], check=True)


def make_models():
    vocabulary = {word: number for number, word in enumerate(["<pad>", "<eos>", "<unk>", *WORDS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    wrapper = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<eos>")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(vocabulary), **sizes)).save_pretrained(
        "llama"
    )
    for folder in ("llama", "pythia"):
        wrapper.save_pretrained(folder)
    make_pythia = (
        "import pathlib, torch, litgpt, litgpt.utils; torch.manual_seed(0);"
        "config = litgpt.Config.from_name('pythia-14m', n_layer=2, n_embd=32, padded_vocab_size=32);"
        "litgpt.utils.save_config(config, pathlib.Path('pythia'));"
        "torch.save(litgpt.GPT(config).state_dict(), 'pythia/lit_model.pth')"
    )
    subprocess.run([PYTHON, "-c", make_pythia], check=True)


def make_data():
    """300 samples leave a last window of 12, and 288 leave none."""
    generator = random.Random(0)

    def write(path, count, *columns):
        Path(path).parent.mkdir(exist_ok=True)
        rows = [{column: sentence() for column in columns} for _ in range(count)]
        Path(path).write_text(json.dumps(rows))

    def sentence():
        return " " + " ".join(generator.choices(WORDS, k=generator.randint(2, 20)))

    write("texts/train.json", 300, "text")
    write("pairs/train.json", 300, "prompt", "chosen", "rejected")
    write("instructions/train.json", 288, "instruction", "output")
    write("instructions/val.json", 8, "instruction", "output")


def main(names):
    install()
    wrong = []
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        make_models()
        make_data()
        for name in names or PROGRAMS:
            arguments, truth = PROGRAMS[name]
            commands = (f'"{PYTHON}" {arguments}'.format(micro_batch=32 // n, accum=n) for n in (1, 4))
            result = verify_commands(*commands)
            print(f"\n{name}, which should be {truth}:\n{result!r}", flush=True)
            wrong += [name] * (result.verdict != truth)
    return f"Wrong verdicts: {', '.join(wrong)}" if wrong else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
