import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import zeroshard
from tests.models import TiedNet
from tests.ranks import torchrun
from zeroshard._cli import main
from zeroshard._cli.models import skeleton
from zeroshard._cli.values import memory, parameter_count

SAMPLES = Path(__file__).parents[1] / "config" / "samples"
LOUD = "[bold]a\x1b[31m:smile:"


@pytest.fixture
def command(capsys):
    def call(*arguments, status=0):
        try:
            returned = main(list(map(str, arguments)))
        except SystemExit as stop:
            returned = stop.code
        out, err = capsys.readouterr()
        assert returned == status, out + err
        assert "\x1b" not in out + err and "Traceback" not in err
        return json.loads(out) if "--json" in arguments and out else out + err

    return call


def test_estimate_gives_the_figures_of_the_zero_paper(command):
    """Its first figure: 7.5B parameters on 64 devices take 120, 31.4, 16.6 and 1.9 GB. It keeps 16-bit gradients.

    Our stage 3 has no 16-bit shard beside the master weights, which pays for its fp32 gradients.
    """
    report = command("estimate", "7.5B", "--ranks", 64, "--json")
    first, second, third = report["rows"][:3]
    assert report["parameters"] == 7_500_000_000 and report["unsharded_bytes"] == pytest.approx(7.5e9 * 18)
    in_16_bits = [(row["state_bytes"] - row["grad_bytes"] / 2) / 1e9 for row in (first, second)]
    assert [*in_16_bits, third["state_bytes"] / 1e9] == pytest.approx([31.4, 16.6, 1.9], abs=0.05)


@pytest.mark.parametrize(
    ("device", "fastest"),
    [("80GB", "Stage 1"), ("40 GiB", "Stage 2"), ("24gb", "Stage 3"), ("10G", "Stage 3, optimizer offloaded")],
)
def test_estimate_names_the_first_setting_that_fits(command, device, fastest):
    report = command("estimate", "7.5B", "--ranks", 8, "--device-memory", device, "--json")
    assert report["fastest"]["name"] == fastest
    assert zeroshard.Config(**report["fastest"]["settings"]).precision == "bf16"


def test_estimate_prints_the_line_to_write_or_that_nothing_fits(command):
    text = command("estimate", "350M", "--ranks", 4, "--device-memory", "80GB", "--precision", "fp32")
    assert "zeroshard.shard(model, optimizer, stage=1)" in text and "Activations come on top" in text
    assert "Nothing fits in 1.0 MiB" in command("estimate", "350M", "--ranks", 4, "--device-memory", "1MB")


def test_estimate_names_a_roomier_setting_where_the_fastest_is_tight(command):
    text = command("estimate", "7.5B", "--ranks", 8, "--device-memory", "31GB")
    assert re.search(r"\n 2 +none .* barely", text) and re.search(r"stage=2.*\nThat is tight.*\n.*stage=3", text)


def test_estimate_counts_activations_adapters_and_quantised_weights(command):
    def first_row(*options):
        report = command("estimate", "2M", "--ranks", 8, "--sequence-length", 64, "--json", *options)
        assert report["rows"][3]["recompute"] and report["rows"][3]["peak_bytes"] < report["rows"][0]["peak_bytes"]
        return report["rows"][0] | report

    small, large = first_row("--batch-size", 8), first_row("--batch-size", 32, "--device-memory", "80MB")
    assert large["activation_bytes"] == pytest.approx(4 * small["activation_bytes"], rel=0.01)
    assert large["fastest"]["settings"] == {"stage": 1, "precision": "bf16", "activation_checkpointing": True}

    quantised = first_row("--lora-rank", 2, "--weight-bits", 4, "--batch-size", 8)
    layers = [layer for layer in skeleton("2M").blocks.modules() if isinstance(layer, torch.nn.Linear)]
    adapters, packed = sum(2 * sum(x.weight.shape) for x in layers), sum(x.weight.numel() for x in layers)
    assert quantised["trainable_parameters"] == adapters and quantised["grad_bytes"] == pytest.approx(
        4 * adapters, 0.05
    )
    expected = packed * (1 / 2 + 4 / 64) + 2 * (2_000_000 - packed + adapters)
    assert quantised["param_bytes"] == pytest.approx(expected, rel=0.01)


def test_estimate_reads_a_hugging_face_folder_that_has_no_weights(command, tmp_path):
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    report = command("estimate", tmp_path, "--ranks", 2, "--optimizer", "sgd", "--precision", "fp32", "--json")
    assert report["parameters"] == 124_439_808  # GPT-2, with its head tied
    assert report["rows"][2]["state_bytes"] == pytest.approx(124_439_808 * 12 / 2, rel=1e-4)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "vit", "num_hidden_layers": 1}))
    assert "pixel_values, not tokens" in command("estimate", tmp_path, "--ranks", 2, "--sequence-length", 8, status=1)
    (tmp_path / "config.json").write_text("{")
    assert "neither a size" in command("estimate", tmp_path, "--ranks", 2, status=1)


def test_estimate_draws_a_chart(command, tmp_path):
    command("estimate", "1B", "--ranks", 8, "--device-memory", "8GB", "--plot", chart := tmp_path / "memory.svg")
    assert all(label in chart.read_text() for label in ("Stage 3, all offloaded", "Device memory", "1B on 8 ranks"))


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["estimate", "1B", "--ranks", "0"], 2, "--ranks: should be a whole number"),
        (["estimate", "1B", "--ranks", "9" * 5000], 2, "--ranks: should be a whole number"),
        (["estimate", "1B", "--ranks", "2", "--device-memory", "24"], 2, "with its unit"),
        (["estimate", "1B", "--ranks", "2", "--sequence-length", "2k"], 2, "--sequence-length: should be a whole"),
        (["estimate", "1B", "--ranks", "2", "--batch-size", "2"], 1, "needs --sequence-length"),
        (["estimate", "1B", "--ranks", "2", "--weight-bits", "4"], 1, "needs --lora-rank"),
        (["estimate", "1B", "--ranks", "2", "--lora-rank", "8", "--weight-bits", "3"], 2, "choose from 4, 8"),
        (["estimate", "7.5", "--ranks", "2"], 1, "from 1K to 1000T"),
        (["estimate", "9e99T", "--ranks", "2"], 1, "from 1K to 1000T"),
        (["estimate", "1B", "--ranks", "2", "--plot", "chart.exe"], 1, ".png, .svg or .pdf"),
        (["estimate", "1M", "--ranks", "2", "--plot", "missing/chart.png"], 1, "No such file"),
        (["config", f"{LOUD}.json"], 1, "[bold]a"),
        (["inspect", LOUD], 1, "[bold]a"),
        (["export", "missing", "out"], 1, "missing"),
        (["inspect", "a", LOUD], 2, r"unrecognized arguments: [bold]a\x1b[31m"),
        (["inspect", "a", f"--{LOUD}"], 2, r"a\x1b[31m"),
        (["estimate", "1B", f"--p={LOUD}"], 2, r"a\x1b[31m"),
        (["estimate", LOUD, "--ranks", "2"], 1, r"a\x1b[31m"),
        (["estimate", "1M", "--ranks", "2", "--plot", f"missing/{LOUD}.png"], 1, r"a\x1b[31m"),
        (["check", "--width", LOUD], 2, r"a\x1b[31m"),
        (["check", "--width", "33"], 2, "multiple of 32"),
        (["export", LOUD, LOUD], 1, r"a\x1b[31m"),
        ([LOUD], 2, r"a\x1b[31m"),
        ([], 2, "COMMAND"),
    ],
)
def test_bad_input_gets_a_message_and_leaves_nothing(command, tmp_path, monkeypatch, arguments, status, message):
    monkeypatch.chdir(tmp_path)
    assert message in command(*arguments, status=status)
    assert not list(tmp_path.iterdir())


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(1000, 10**12))
def test_a_size_gives_a_model_of_exactly_that_many_parameters(count):
    assert sum(parameter.numel() for parameter in skeleton(f"{count:,}").parameters()) == count


def test_sizes_are_read_as_people_write_them():
    assert {parameter_count(text) for text in ("7.5B", "7.5 b", "7500M", "7.5e9", "7_500_000_000")} == {7_500_000_000}
    assert parameter_count("gpt2") is parameter_count("org/7B") is None
    assert {memory(text) for text in ("24GB", "24 GiB", "24g", "24576MB")} == {24 << 30}


@pytest.mark.parametrize("sample", sorted(SAMPLES.iterdir()), ids=lambda path: path.name)
def test_config_prints_a_form_that_means_the_same(command, sample):
    expected = zeroshard.Config.from_file(sample)
    assert zeroshard.Config(**command("config", sample, "--json")["config"]) == expected
    assert zeroshard.Config.model_validate_json(command("config", sample).partition("own config:")[2]) == expected


def test_a_terminal_that_knows_only_ascii_gets_other_letters_escaped(tmp_path, monkeypatch):
    (path := tmp_path / "données.json").write_bytes((SAMPLES / "ours.json").read_bytes())
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "ascii"))
    assert main(["config", str(path)]) == 0
    assert rb"donn\xe9es.json" in printed.getvalue() and rb"/mnt/donn\xe9es" in printed.getvalue()


def test_config_lists_every_refusal_as_plain_text(command, tmp_path):
    keys = {"zero_optimization": {"stage": 7}, "gradient_clipping": 0.5, "train_batch_size": 8, LOUD: float("nan")}
    (path := tmp_path / "ds.json").write_text(json.dumps(keys).replace("NaN", "1"))
    text = command("config", path, status=1)
    assert re.search(r"zero_optimization.stage +refused", text) and r"[bold]a\x1b[31m:smile:" in text
    assert re.search(r"gradient_clipping +left to the loop", text)
    assert command("config", path, "--json", status=1)["config"] is None


def save(path):
    model = TiedNet()
    model.register_buffer("[bold]a:smile:", torch.ones(2))
    model.blocks[0].requires_grad_(False)
    model, optimizer = zeroshard.shard(model, torch.optim.AdamW(model.parameters()), stage=3)
    model(torch.arange(5)).sum().backward()
    optimizer.step()
    zeroshard.save(path, model, optimizer)
    return model.state_dict()


@pytest.fixture
def saved(ranks, tmp_path):
    return tmp_path / "checkpoint", ranks(2).run(save, tmp_path / "checkpoint")[0]


def test_inspect_lists_the_contents(command, saved):
    path, state = saved
    report = command("inspect", path, "--json")
    assert (report["ranks"], report["steps"], report["optimizers"], report["verified"]) == (2, 1, ["AdamW"], True)
    assert report["parameters"] == sum(p.numel() for p in TiedNet().parameters()) > report["trainable_parameters"]
    shapes = {name: tensor["shape"] for tensor in report["tensors"] for name in (tensor["name"], *tensor["tied"])}
    assert shapes == {name: list(tensor.shape) for name, tensor in state.items()}
    text = command("inspect", path)
    assert "embedding.weight = head.weight" in text and "all match" in text and "more (--all)" in text
    assert "[bold]a:smile:" in text
    assert "blocks.3.down.bias" in command("inspect", path, "--all")


def test_a_flipped_bit_fails_inspect_and_export(command, saved, tmp_path):
    path, _ = saved
    victim = next(path / name for name in command("inspect", path, "--json")["files"] if "model" in name)
    content = bytearray(victim.read_bytes())
    content[8 + int.from_bytes(content[:8], "little")] ^= 1  # the first byte after the header
    victim.write_bytes(content)
    assert victim.name in command("inspect", path, status=1)
    assert victim.name in command("export", path, tmp_path / "out", status=1)
    assert "not verified" in command("inspect", path, "--no-verify")


def test_export_writes_the_weights(command, saved, tmp_path):
    path, state = saved
    assert "model.safetensors" in command("export", path, tmp_path / "whole")
    weights = load_file(tmp_path / "whole" / "model.safetensors")
    assert set(state) - set(weights) <= {"head.weight"}
    torch.testing.assert_close(weights, {name: state[name] for name in weights}, rtol=0, atol=0)

    options = ["--dtype", "bf16", "--trainable-only", "--max-file-size", "1KB", "--json"]
    files = [name for name in command("export", path, tmp_path / "cut", *options)["files"] if "index" not in name]
    parts = {name: tensor for file in files for name, tensor in load_file(file).items()}
    assert len(files) > 1 and "blocks.0.up.weight" not in parts
    assert torch.equal(parts["blocks.1.up.weight"], state["blocks.1.up.weight"].bfloat16())


@pytest.mark.full
def test_a_terminal_gets_a_progress_bar_and_the_json_stays_clean(saved, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    done = subprocess.run(
        [sys.executable, "-m", "zeroshard", "inspect", saved[0], "--json"], capture_output=True, text=True, timeout=200
    )
    assert "Verifying" in done.stderr and "100%" in done.stderr
    assert json.loads(done.stdout)["verified"]


def examples(program):
    """The commands of the docs page that start with this program, each with the output that is shown for it."""
    page = (Path(__file__).parents[2] / "docs" / "command-line.md").read_text()
    return [(line.split(), shown) for line, shown in re.findall(rf"^\$ {program} (.*)\n([^$]*?)(?=\$|```)", page, re.M)]


def test_the_examples_of_the_docs_run_and_print_what_is_shown(command, ranks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ranks(2).run(save, tmp_path / "checkpoints" / "step-1000")
    shutil.copy(SAMPLES / "deepspeed.json", "ds_config.json")
    assert len(examples("zeroshard")) == 4
    for arguments, shown in examples("zeroshard"):
        printed = command(*arguments)
        assert not shown or printed.split() == shown.split()


@pytest.mark.full
def test_check_runs_under_torchrun_as_the_docs_say():
    arguments, _ = examples("torchrun")[-1]
    done = torchrun(*arguments[arguments.index("-m") :], "--cpu", "--megabytes=1", timeout=280)
    assert "| FSDP2" in done.stdout
    assert done.returncode == 0, done.stdout
    assert done.stdout.count("runs match") == 1 and re.search(r"Reduce gradients +[\d.]+ \w+/s", done.stdout)
