"""What only a real NVIDIA GPU can show: its kernels' results, its rounding and its allocator. No network is needed."""

import bitsandbytes
import pytest
import torch
from kit import makers, tiny
from test_training import Dies, adapted, assert_fast_equals_plain, distance, gradients, rows, train  # noqa: F401

from tunecast.model import hardware, loading, nf4, varlen
from tunecast.model.base import Base
from tunecast.model.families import FAMILIES
from tunecast.model.hardware import Device
from tunecast.store import files
from tunecast.store.content import Content
from tunecast.training.passes import CodePath, Passes

pytestmark = pytest.mark.gpu
ON_CUDA = {"device": "cuda", "checkpoint_minutes": 9}


@pytest.fixture(params=["bf16", "fp16", "fp16 without flash attention"])
def precision(request, monkeypatch):
    """The last is what a T4 runs, and the only one that it can."""
    if "without" in request.param:
        monkeypatch.setattr(varlen, "has_flash", lambda query: False)
    elif torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("This GPU has neither bf16 nor flash attention.")
    return request.param[:4]


def test_nf4_values_equal_the_merges():
    weight = torch.randn(2048, 2048).bfloat16()
    packed, state = bitsandbytes.functional.quantize_4bit(weight.cuda(), blocksize=64, quant_type="nf4")
    state.dtype = torch.float32
    differing = ~torch.isclose(bitsandbytes.functional.dequantize_4bit(packed, state).cpu(), nf4.round_weights(weight))
    assert differing.float().mean() < 1e-4


def test_the_base_stays_in_nf4_and_the_kernels_match_bitsandbytes_own_layers(model):
    base = loading.load(Base(Content("", model), "nf4"), 512, Device("cuda"))
    assert any(isinstance(module, bitsandbytes.nn.Linear4bit) for module in base.modules())
    assert_fast_equals_plain(adapted(base), rows(), tolerance=2e-3, fast=CodePath.KERNELS)


@pytest.mark.parametrize("family", sorted(name for name, family in FAMILIES.items() if family.packs))
def test_the_kernels_give_the_plain_paths_loss_and_gradients(family):
    batch = rows((9, 12, 12, 40, 100))
    assert_fast_equals_plain(adapted(makers.build_type(family)).cuda(), batch, fast=CodePath.KERNELS)


@pytest.mark.parametrize("lengths", [(9, 12, 40), (9, 33, 64, 65, 130, 700), (1000,)])
@pytest.mark.parametrize("head_size", [32, 128])
def test_in_16_bits_the_kernels_are_as_near_to_float32_as_the_plain_path(tmp_path, precision, lengths, head_size):
    shape = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": head_size}
    base = Base(Content("", tiny.write_model(tmp_path, **shape)), "nf4")

    def gradient(device, path):
        passes = Passes(tuned := adapted(loading.load(base, 512, device)), path)

        @torch.autocast("cuda", device.dtype, enabled=device.precision != "fp32")
        def compute():
            return passes.token_losses(rows(lengths)).sum()

        with passes.open():
            return torch.cat([grad.flatten() for grad in gradients(tuned, compute)[1].values()])

    exact = gradient(Device("cuda"), CodePath.PLAIN)
    plain, fast = (
        (gradient(Device("cuda", precision), path) - exact).norm() / exact.norm()
        for path in (CodePath.PLAIN, CodePath.KERNELS)
    )
    assert fast < 1.5 * plain < 0.1


def test_training_takes_the_kernels_and_learns(train, tmp_path, precision):  # noqa: F811
    train("gpu", precision=precision, max_steps=40, machine=ON_CUDA)
    facts = files.read_json(tmp_path / "gpu" / "training.json")
    assert facts["loss"][-1][1] < facts["loss"][0][1] / 2 and "warnings" not in facts
    assert (facts["device"], facts["path"]) == ("cuda", "kernels")


@pytest.mark.parametrize("optimizer", ["adamw", "adamw_8bit"])
def test_a_resumed_run_gives_the_adapter_of_an_unbroken_one(train, optimizer):  # noqa: F811
    settings = {"optimizer": optimizer, "rank": 64, "max_steps": 6, "learning_rate": 0.001}
    settings |= {"machine": ON_CUDA | {"checkpoint_minutes": 0}}
    with pytest.raises(KeyboardInterrupt):
        train("broken", Dies(3), **settings)
    resumed = train("broken", watching := Dies(-1), **settings)
    assert watching.seen == [3, 4, 5] and distance(resumed, train("unbroken", **settings)) < 0.01


def test_training_that_runs_out_of_memory_goes_on_with_fewer_rows_at_a_time(train, tmp_path, capsys):  # noqa: F811
    wide = tiny.write_model(tmp_path / "wide", intermediate_size=16384, num_hidden_layers=8)
    settings = {"model": wide, "batch_size": 128, "max_steps": 3, "learning_rate": 0.001}
    settings |= {"machine": ON_CUDA | {"fast": True, "gradient_checkpointing": False}}
    hardware.release_gpu_memory()
    torch.cuda.reset_peak_memory_stats()
    before, whole = torch.cuda.memory_reserved(), train("whole", **settings)
    room = before + 0.6 * (torch.cuda.max_memory_allocated() - before)
    hardware.release_gpu_memory()
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        cramped = train("cramped", **settings)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "rows at a time" in capsys.readouterr().err and distance(cramped, whole) < 0.02
