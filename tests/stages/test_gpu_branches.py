"""The code that only a GPU reaches, on the stand-in card."""

import json
import os
import subprocess
import sys

import pytest
from kit import card, makers, tiny

import tunecast
from tunecast.llamacpp import toolchain
from tunecast.stages import resources

IN_TORCH = {"rounding", "train", "phase", "reference", "original", "lesson", "fit"}


def on_card(code, *arguments, **settings):
    """Gives the last line that the code prints, as JSON, and all that it said."""
    env = os.environ | card.environment(**settings) | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1]), done.stderr


SHORT_FIT = """
import sys
from kit.card import watch
from tunecast.stages.fit import calibration
calibration.STEPS = 12
"""


@pytest.mark.promise
def test_a_job_with_a_phase_and_a_fit_runs_on_a_t4_and_no_stage_keeps_its_memory(model, tmp_path, tools):
    pairs = [{"prompt": text, "chosen": "wait", "rejected": label} for text, label in tiny.ROWS if label != "wait"]
    phases = [{"method": "dpo", "data": tiny.write_lines(tmp_path / "pairs.jsonl", pairs).name, "max_steps": 6}]
    phases[0]["learning_rate"] = 0.003
    job = tiny.write_config(
        tmp_path, model, train={"max_steps": 30}, phases=phases, export={"quants": ["Q4_0"], "fit": True}
    )
    result, said = on_card(SHORT_FIT + "watch.run(sys.argv[1])", job)
    assert result["ok"], result["error"]
    assert result["phases"][0]["tuning"] == "helped" and result["files"][0]["kl_before_fit"]
    assert {each["kind"] for each in result["used"] if each["peak"]} >= IN_TORCH
    assert [each for each in result["used"] if each["held"]] == []
    assert "cuda, fp16" in said and "the CPU" not in said and "overflowed" not in said


@pytest.mark.promise
def test_a_fit_that_runs_out_of_gpu_memory_goes_on_with_the_cpu(job, tools):
    cramped = """
from kit.card.attach import number
from tunecast.stages.fit import fitting
distil = fitting.Fitting.distil
def with_no_room(self):
    number("cap").value = number("live").value
    distil(self)
fitting.Fitting.distil = with_no_room
watch.run(sys.argv[1], ["export.quants=[Q4_0]", "export.fit=true"], until="fit")
"""
    result, _ = on_card(SHORT_FIT + cramped, job)
    assert result["ok"] and any("ran out of GPU memory" in each for each in result["warnings"])
    assert result["stages"][-1]["status"] == "ran" and "fitted" in [each["kind"] for each in result["used"]]


SCORE = """
import json, pathlib, sys
from tunecast.data.encode import Example
from tunecast.evaluation.answers import Query
from tunecast.evaluation.in_torch import TorchBackend
from tunecast.model.base import Base, Model
from tunecast.store.content import Content
found = []
for folder in sys.argv[1:]:
    for device in ("auto", "cpu"):
        backend = TorchBackend(Model(Base(Content("", pathlib.Path(folder)), "16bit"), 512), device)
        [own] = backend.logprobs([Query(Example(prompt="", prompt_ids=[5, 6, 7]), [8, 9, 2])])
        found.append([str(backend.device), backend.slow, own.answer])
print(json.dumps(found))
"""


@pytest.mark.promise
@pytest.mark.parametrize("gb, by_layer", [(25, False), (0.002, True)])
def test_a_model_is_scored_in_float32_on_the_card_and_one_that_is_too_large_a_layer_at_a_time(tmp_path, gb, by_layer):
    base = tiny.write_model(tmp_path / "base", num_hidden_layers=32)
    (on_gpu, on_cpu), _ = on_card(SCORE, base, card="3090", gb=gb)
    assert on_gpu[:2] == ["cuda, in fp32", by_layer] and on_gpu[2] == pytest.approx(on_cpu[2], abs=1e-4)


@pytest.mark.promise
def test_families_that_have_kernels_on_the_hub_load_without_it(tmp_path):
    folders = [tmp_path / name for name in ("Qwen3.5", "LFM2")]
    for folder in folders:
        makers.write(folder, folder.name)
    found, _ = on_card(SCORE, *folders)
    assert [each[0] for each in found[::2]] == ["cuda, in fp32"] * 2


@pytest.mark.parametrize("gb, needed", [(19.3, False), (9.8, True)], ids=["24 GB", "T4"])
def test_an_8b_step_is_checkpointed_only_on_a_card_that_needs_it(monkeypatch, gb, needed):
    import types

    import transformers

    from tunecast.model.hardware import Device
    from tunecast.stages.train import loop

    monkeypatch.setattr(Device, "free_memory", lambda device: gb * 1e9)
    model = types.SimpleNamespace(config=transformers.LlamaConfig(intermediate_size=14336))
    assert loop._needs_checkpointing(model, 2048, Device("cuda", "bf16")) == needed


def test_a_gpu_that_torch_cannot_use_is_named_and_not_counted_on(job, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(resources, "gpu_memory", resources.gpu_memory.__wrapped__)
    monkeypatch.setattr(toolchain, "has_nvidia", lambda: True)
    result = tunecast.plan(job, ["train.seed=1"])
    assert result.estimate["device"] == "the CPU" and any("torch cannot use it" in each for each in result.warnings)


@pytest.mark.parametrize("listed, used", [("  Vulkan0: AMD Radeon (8192 MiB)", True), ("  BLAS: MKL", False)])
def test_a_gpu_that_llama_cpp_reaches_through_vulkan_counts_as_one(tmp_path, listed, used):
    (server := tmp_path / "llama-server").write_text(f"#!/bin/sh\necho 'Available devices:'; echo '{listed}'\n")
    server.chmod(0o755)
    assert toolchain.Runtime("any", tmp_path).uses_gpu() == used
