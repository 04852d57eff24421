"""The fast paths equal the plain ones, and training is never lost."""

import contextlib
import dataclasses
import functools
import random
import shutil

import bitsandbytes
import pytest
import torch
import transformers
from kit import makers, programs, tiny
from safetensors.torch import load_file

import tunecast
from tunecast import processes
from tunecast.config.sections import Machine, Recipe
from tunecast.data import packed as packed_rows
from tunecast.data.packed import Tokens
from tunecast.model import attention, loading, lora, nf4, packing
from tunecast.model.base import Base, Model
from tunecast.model.families import FAMILIES
from tunecast.model.hardware import Device
from tunecast.store import files
from tunecast.store.content import Content
from tunecast.training import first_step, fused, loop, loss
from tunecast.training.job import Job
from tunecast.training.passes import CodePath, Passes
from tunecast.training.watcher import Watcher


def rows(lengths=(9, 12, 12, 40, 300), opening=6):
    chance = random.Random(0)
    made = [[7] * opening + chance.choices(range(512), k=length - opening) for length in lengths]
    return [Tokens(ids, [at >= len(ids) - 3 or at % 7 == 0 for at in range(len(ids))]) for ids in made]


def adapted(model, **recipe):
    torch.manual_seed(1)
    model = lora.attach(model, Recipe(rank=4, **recipe), {}, [])
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.05)
    return model.train()


def gradients(model, compute):
    model.zero_grad()
    (value := compute()).backward()
    return value.detach(), {name: each.grad.clone() for name, each in model.named_parameters() if each.requires_grad}


def hugging_face_loss(model, batch):
    """Row by row, through the model's own forward and loss."""
    total = 0
    for row in batch:
        labels = torch.tensor(
            [[token if trained else -100 for token, trained in zip(*row, strict=True)]], device=model.device
        )
        total += model(input_ids=torch.tensor([row.ids], device=model.device), labels=labels).loss * sum(
            row.trained[1:]
        )
    return total


def packed_loss(model, batch, **options):
    return loss.token_losses(model, batch, share=True, **options).sum()


def assert_fast_equals_plain(model, batch, tolerance=1e-4, fast=CodePath.FAST):
    plain, found = gradients(model, lambda: hugging_face_loss(model, batch)), []
    passes = Passes(model, CodePath.PLAIN)
    for path, checkpointing in ((CodePath.PLAIN, False), (fast, False), (fast, True)):
        passes.take(path)
        if checkpointing:
            passes.model.gradient_checkpointing_enable({"use_reentrant": False})
        with passes.open():
            found.append(gradients(model, lambda: passes.token_losses(batch).sum()))
    for value, grads in found:
        assert value.item() == pytest.approx(plain[0].item(), rel=tolerance)
        assert (
            max(((grads[name] - grad).norm() / grad.norm()).item() for name, grad in plain[1].items()) < tolerance * 10
        )


@pytest.mark.parametrize("family", sorted(name for name, family in FAMILIES.items() if family.packs))
def test_the_fast_path_has_the_plain_paths_loss_and_gradients(family, monkeypatch):
    monkeypatch.setattr(loss, "LOGITS_PER_CHUNK", 1)
    model = adapted(makers.build_type(family))
    assert packing.supports(model.get_base_model())
    long = (100,) if FAMILIES[family].mixer else (300, 700)
    assert_fast_equals_plain(model, [*rows((9, 12, 12, 40, *long)), *rows((30,))])


@pytest.mark.parametrize("family", ["gpt_oss", "cohere", "mamba"])
def test_any_other_family_gets_the_chunked_head_and_little_padding(family):
    model, heads, bodies = adapted(makers.build_type(family)), [], []
    batch, inner = rows((9, 12, 12, 60)), model.get_base_model()
    assert_fast_equals_plain(model, batch)
    inner.get_output_embeddings().register_forward_hook(lambda *_: heads.append(1))
    inner.get_input_embeddings().register_forward_pre_hook(lambda _, given: bodies.append(given[0].shape))
    packed_loss(inner, batch)
    assert not packing.supports(inner) and heads == [] and bodies == [(2, 59), (2, 11)]


def test_a_model_that_reshapes_its_logits_is_scored_by_its_own_forward():
    model = tiny.build()

    class Shifted(type(model)):
        def forward(self, **inputs):
            given = super().forward(**{key: value for key, value in inputs.items() if key != "batch"})
            given.logits = given.logits + torch.arange(512) / 100
            return given

    plain, batch = loss.plain_token_losses(model, rows((9, 12))).sum(), rows((9, 12))
    model.__class__ = Shifted
    model.config.model_type = "shifted"
    assert packed_loss(model, batch) == loss.plain_token_losses(model, batch).sum() != plain


@pytest.mark.parametrize(
    "recipe",
    [
        {"use_rslora": True},
        {"use_dora": True},
        {"modules_to_save": ["lm_head", "norm"]},
        {"target_modules": ["up_proj"]},
    ],
)
def test_the_fast_path_is_exact_for_each_kind_of_adapter(recipe):
    assert_fast_equals_plain(adapted(tiny.build(), **recipe), rows((20, 21, 300), opening=0))


def test_a_long_batch_goes_through_a_layer_in_parts_with_the_same_result(monkeypatch):
    monkeypatch.setattr(fused, "TOKENS_AT_ONCE", 100)
    assert_fast_equals_plain(adapted(tiny.build()), rows())


def test_packed_nf4_layers_are_fused_with_bitsandbytes_own_loss_and_gradients(model):
    packed = adapted(loading.load(Base(Content("", model), "nf4", True), 512, Device(), packed=True))
    assert_fast_equals_plain(packed, rows(), tolerance=1e-3)
    mlp = packed.get_base_model().model.layers[0].mlp
    assert "forward" in vars(mlp) and isinstance(mlp.up_proj.base_layer, bitsandbytes.nn.Linear4bit)


@pytest.mark.parametrize("lengths", [(9, 12, 40), (9, 200)])
def test_in_bf16_the_fast_path_is_as_near_to_float32_as_the_plain_path(model, lengths):
    def measure(dtype, fast):
        tuned = adapted(
            loading.load(
                Base(Content("", model), "nf4"), 512, Device("cpu", "bf16" if dtype == torch.bfloat16 else "fp32")
            )
        )
        inner, batch = tuned.get_base_model(), rows(lengths)
        if fast:
            fused.FusedLayers(tuned).install()

        @torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16)
        def compute():
            return packed_loss(inner, batch) if fast else hugging_face_loss(tuned, batch)

        with packing.attention_by_row(inner) if fast else contextlib.nullcontext():
            return torch.cat([grad.flatten() for grad in gradients(tuned, compute)[1].values()])

    exact = measure(torch.float32, False)
    plain, fast = ((measure(torch.bfloat16, way) - exact).norm() / exact.norm() for way in (False, True))
    assert fast < 1.5 * plain < 0.1


@pytest.mark.parametrize("rows, heads, key_heads, length", [(1, 6, 2, 300), (3, 2, 2, 256), (2, 4, 1, 129)])
def test_attention_by_blocks_has_the_values_and_gradients_of_torchs(rows, heads, key_heads, length):
    torch.manual_seed(0)
    states = [
        torch.randn(rows, length, each, 8).transpose(1, 2).requires_grad_() for each in (heads, key_heads, key_heads)
    ]
    theirs = torch.nn.functional.scaled_dot_product_attention(*states, is_causal=True, scale=0.3, enable_gqa=True)
    ours, grad = attention.Causal.apply(*states, 0.3), torch.randn_like(theirs)
    torch.testing.assert_close(*([each, *torch.autograd.grad(each, states, grad)] for each in (ours, theirs)))


def test_a_sharded_layer_is_called_once_however_a_process_would_group_its_rows(monkeypatch):
    monkeypatch.setattr(packing, "supports", lambda model: False)
    inner, batch, calls = adapted(tiny.build()).get_base_model(), rows((9, 701)), []
    inner.model.layers[0].register_forward_hook(lambda *_: calls.append(1))
    grouped = packed_loss(inner, batch)
    assert len(calls) > 1
    calls.clear()
    (whole := packed_loss(inner, batch, sharded=True)).backward()
    assert calls == [1] and whole.item() == pytest.approx(grouped.item(), rel=1e-5)


def test_the_shared_opening_and_no_padding_are_computed():
    assert packing.pack(rows((9, 12, 40)), "cpu").ids.shape[1] == 6 + 2 + 5 + 33
    assert packing.pack([*rows((9, 12, 40)), rows((9,))[0]], "cpu").ids.shape[1] == 6 + 2 + 5 + 33


@pytest.mark.parametrize(
    "shape, dtype", [((1300, 576), torch.bfloat16), ((77, 33), torch.float32), ((512, 256), torch.float16)]
)
@pytest.mark.parametrize("double_quant", [False, True])
def test_nf4_rounding_equals_bitsandbytes_bit_for_bit(shape, dtype, double_quant):
    weight = (torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 0.1).to(dtype)
    weight[3] = 0
    packed, state = bitsandbytes.functional.quantize_4bit(
        weight, blocksize=64, quant_type="nf4", compress_statistics=double_quant
    )
    state.dtype = torch.float32
    theirs = bitsandbytes.functional.dequantize_4bit(packed, state).view(shape)
    assert torch.equal(nf4.round_weights(weight, double_quant), theirs) and torch.equal(
        nf4.expand(packed, state), theirs
    )


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_expanded_nf4_trains_as_the_packed_layers_of_a_gpu_do_and_evaluating_changes_nothing(tmp_path, family):
    base, batch = Base(Content("", tiny.write_model(tmp_path, family)), "nf4"), rows((9, 20))
    packed, expanded = (adapted(loading.load(base, 512, Device(), packed=way)) for way in (True, False))
    assert any(isinstance(module, bitsandbytes.nn.Linear4bit) for module in packed.modules())
    expanded.load_state_dict(
        {name: value for name, value in packed.named_parameters() if value.requires_grad}, strict=False
    )
    with torch.no_grad():
        hugging_face_loss(expanded.eval(), batch)
    theirs, ours = (
        gradients(each.train(), lambda each=each: hugging_face_loss(each, batch)) for each in (packed, expanded)
    )
    assert ours[0].item() == pytest.approx(theirs[0].item(), rel=1e-3)
    assert max(((ours[1][name] - grad).norm() / grad.norm()).item() for name, grad in theirs[1].items()) < 0.02


@pytest.mark.parametrize(
    "capability, family, chosen",
    [((7, 5), "llama", "fp16"), ((8, 0), "llama", "bf16"), ((7, 5), "gemma3_text", "fp32")],
)
def test_precision_follows_compute_capability(monkeypatch, capability, family, chosen):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr("tunecast.model.hardware.cuda_problem", lambda: None)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
    assert Device.choose(model_type=family) == Device("cuda", chosen)


@pytest.fixture
def train(model, tmp_path):
    """It needs no toolchain, so that the GPU tests run with no network."""
    with packed_rows.writer(samples := tmp_path / "samples") as append:
        for sample in tunecast.preview(tiny.write_config(tmp_path, model), rows=154).samples:
            append(sample.ids, [label >= 0 for label in sample.labels])

    def run(name, *callbacks, machine=None, model=model, **recipe):
        recipe = Recipe(
            **{"rank": 4, "max_steps": 14, "batch_size": 16, "learning_rate": 0.01, "precision": "fp32"} | recipe
        )
        machine = Machine(**{"checkpoint_minutes": 0, "device": "cpu"} | (machine or {}))
        job = Job(
            "tiny",
            Model(Base(Content("", model), "nf4"), 512),
            samples,
            rows((9, 12)),
            {},
            [],
            model,
            recipe,
            machine,
            tmp_path / name / "saved",
        )
        loop.train(job, tmp_path / name, callbacks)
        return tmp_path / name / "adapter" / "adapter_model.safetensors"

    return run


def test_the_fused_layers_are_still_in_place_in_every_step(train):
    class Looks(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            layer = model.get_base_model().model.layers[0]
            seen.append(all("forward" in vars(each) for each in (layer.input_layernorm, layer.mlp)))

    seen = []
    train("fused", Looks(), max_steps=3)
    assert seen == [True] * 3


def told(tmp_path, name):
    facts = files.read_json(tmp_path / name / "training.json")
    return facts["path"], " ".join(facts.get("warnings", ()))


def test_the_first_step_check_leaves_the_adapter_alone_and_the_plain_path_trains_the_same(train, tmp_path, capsys):
    made = {
        fast: train(str(fast), max_steps=3, lora_dropout=0, machine={"fast": fast}) for fast in ("auto", True, False)
    }
    assert made["auto"].read_bytes() == made[True].read_bytes() and 0 < distance(made[False], made[True]) < 1e-3
    assert [told(tmp_path, str(fast)) for fast in made] == [("fast", ""), ("fast", ""), ("plain", "")]
    assert "The fast path is used. In a trial step it is within 0.0%" in capsys.readouterr().err


def half_of_the_first_factors_gradient(*given, real=fused._project_back):
    grad_x, down, up = real(*given)
    return grad_x, down / 2, up


@pytest.mark.parametrize(
    "module, name, fault, said",
    [
        (fused, "_project_back", half_of_the_first_factors_gradient, "by 50% from the plain path's on cpu"),
        (packing, "_fused_attention", lambda query, *_: query * torch.nan, "from the plain path's"),
        (packing, "_fused_attention", lambda query, *_: query @ query, "fails on cpu"),
    ],
)
def test_a_fast_path_that_is_wrong_or_fails_is_left_with_a_warning(
    train, tmp_path, monkeypatch, module, name, fault, said
):
    plain = train("plain", max_steps=2, machine={"fast": False})
    monkeypatch.setattr(module, name, fault)
    assert train("auto", max_steps=2).read_bytes() == plain.read_bytes()
    assert told(tmp_path, "auto")[0] == "plain" and said in told(tmp_path, "auto")[1]


def test_a_slower_fast_path_is_left_and_a_resumed_run_keeps_to_that(train, tmp_path, monkeypatch, capsys):
    def step(passes, path, *more, real=first_step._step):
        return dataclasses.replace(real(passes, path, *more), seconds=1 if path is CodePath.PLAIN else 2)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(first_step, "_step", step)
        train("slow", Dies(2), max_steps=3)
    assert "the fast one is slower: 2.00 s against 1.00 s" in capsys.readouterr().err
    assert train("slow", max_steps=3).exists() and told(tmp_path, "slow") == ("plain", "")


@dataclasses.dataclass
class Dies(transformers.TrainerCallback):
    step: int
    seen: list = dataclasses.field(default_factory=list)

    def on_step_begin(self, args, state, control, **_):
        self.seen.append(state.global_step)
        if state.global_step == self.step:
            raise KeyboardInterrupt


@pytest.mark.promise
@pytest.mark.parametrize("lost, resumes_at", [(None, 12), ("optimizer.pt", 11), ("seal.json", 11)])
def test_a_resumed_run_gives_the_bytes_of_an_unbroken_one(train, tmp_path, lost, resumes_at):
    unbroken = train("unbroken", lora_dropout=0.1, machine={"eval_steps": 0, "checkpoint_minutes": 9})
    with pytest.raises(KeyboardInterrupt):
        train("broken", Dies(12), lora_dropout=0.1)
    saved = tmp_path / "broken" / "saved"
    assert sorted(path.name for path in saved.glob("checkpoint*")) == ["checkpoint-11", "checkpoint-12"]
    if lost:
        (saved / "checkpoint-12" / lost).unlink()
    assert train("broken", watching := Dies(-1), lora_dropout=0.1).read_bytes() == unbroken.read_bytes()
    assert watching.seen[0] == resumes_at
    curves = files.read_json(tmp_path / "broken" / "training.json")
    assert [step for step, _ in curves["loss"]] == list(range(1, 15)) and curves["eval_loss"][-1][0] == 14


def test_a_run_begun_on_a_gpu_does_not_move_to_the_cpu_unasked(train, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(KeyboardInterrupt):
        train("run", Dies(2))
    seal = tmp_path / "run" / "saved" / "checkpoint-2" / "seal.json"
    files.write_json(seal, files.read_json(seal) | {"device": "cuda"})
    with pytest.raises(tunecast.InputError, match="began on a GPU"):
        train("run", machine={"device": "auto"})
    assert train("run").exists()


def distance(first, second):
    ours, theirs = load_file(first), load_file(second)
    return max(((ours[name] - value).norm() / value.norm()).item() for name, value in theirs.items())


def test_running_out_of_memory_halves_the_micro_batch_and_keeps_the_result(train, monkeypatch):
    whole, sizes, real = train("whole", max_steps=3), [], loss.token_losses
    assert distance(train("accumulated", max_steps=3, batch_size=4, gradient_accumulation_steps=4), whole) < 1e-3

    def cramped(model, batch, *options):
        sizes.extend([len(batch)] * model.training)
        if len(batch) > 4 and model.training:
            raise torch.OutOfMemoryError
        return real(model, batch, *options)

    monkeypatch.setattr(loss, "token_losses", cramped)
    assert distance(train("cramped", max_steps=3), whole) < 1e-3 and sizes[:4] == [16, 8, 4, 4]


def test_running_out_of_memory_on_the_held_out_rows_costs_only_that_figure(train, tmp_path, monkeypatch):
    def cramped(model, batch, *options, real=loss.token_losses):
        if not model.training:
            raise torch.OutOfMemoryError
        return real(model, batch, *options)

    monkeypatch.setattr(loss, "token_losses", cramped)
    assert train("cramped", max_steps=3, machine={"fast": True}).exists()
    assert files.read_json(tmp_path / "cramped" / "training.json")["eval_loss"] == []


def test_the_adapter_stays_in_float32_on_a_packed_base_in_bf16(train, monkeypatch):
    monkeypatch.setattr(loading, "load", functools.partial(loading.load, packed=True))
    saved = load_file(train("packed", precision="bf16", max_steps=2, machine={"eval_steps": 0}))
    assert not any(torch.equal(value, value.bfloat16().to(value.dtype)) for value in saved.values())


def test_a_run_begun_in_fp16_resumes_in_another_precision(train):
    with pytest.raises(KeyboardInterrupt):
        train("moved", Dies(2), precision="fp16", max_steps=4)
    assert train("moved", watching := Dies(-1), max_steps=4).exists() and watching.seen == [2, 3]


def test_a_nan_loss_stops_the_run_with_its_cause(train):
    with pytest.raises(tunecast.StageError, match=r"became nan at step \d.*Try train.learning_rate=0.00"):
        train("wild", learning_rate=1e30, warmup_ratio=0)


def test_a_diverging_run_stops_early_and_names_the_learning_rate(train):
    watching = Dies(-1)
    with pytest.raises(tunecast.StageError, match="diverged.*learning rate, 30,.*train.learning_rate=0.002"):
        train("wild", watching, learning_rate=30, max_steps=100, modules_to_save=["lm_head"])
    assert len(watching.seen) < 20


def test_keep_best_gives_the_step_with_the_lowest_held_out_loss_after_a_resume_too(train, tmp_path, monkeypatch):
    from tunecast.training.trainer import Trainer

    monkeypatch.setattr(Trainer, "held_out_loss", lambda self, _: 9 + abs(self.state.global_step - 4))
    steady = {"lr_scheduler_type": "constant", "max_steps": 8, "keep_best": True, "machine": {"eval_steps": 2}}
    with pytest.raises(KeyboardInterrupt):
        train("best", Dies(7), **steady)
    assert train("best", **steady).read_bytes() == train("short", **steady | {"max_steps": 4}).read_bytes()
    assert files.read_json(tmp_path / "best" / "training.json")["kept_step"] == 4


def test_neftune_and_each_optimizer_change_the_adapter_and_still_learn(train, tmp_path):
    settings = [{}, {"neftune_noise_alpha": 5}, {"optimizer": "adafactor"}, {"optimizer": "adamw_8bit", "rank": 64}]
    settings += [{"optimizer": "sgd", "learning_rate": 0.5}]
    made = {
        train(str(at), max_steps=6, machine={"checkpoint_minutes": 9}, **each).read_bytes()
        for at, each in enumerate(settings)
    }
    curves = [files.read_json(tmp_path / str(at) / "training.json") for at in range(len(settings))]
    assert len(made) == len(settings) and all(each["loss"][-1][1] < 0.9 * each["loss"][0][1] for each in curves)
    assert curves[0]["eval_loss"][0] == curves[1]["eval_loss"][0] and curves[0]["loss"][0] != curves[1]["loss"][0]


def test_training_on_the_prompt_labels_every_token_but_the_first(model, tmp_path):
    [sample] = tunecast.preview(tiny.write_config(tmp_path, model), ["train.train_on_inputs=true"], rows=1).samples
    assert sample.labels[1:] == sample.ids[1:] and "user" in sample.trained[0]


@pytest.mark.promise
def test_fp16_scales_the_loss_and_reports_skipped_steps(train, tmp_path, monkeypatch):
    train("usual", precision="fp16", max_steps=6)
    assert files.read_json(tmp_path / "usual" / "training.json")["skipped_steps"] == 0
    monkeypatch.setattr("tunecast.training.trainer.FIRST_LOSS_SCALE", 2.0**20)
    train("half", precision="fp16", max_steps=30)
    facts = files.read_json(tmp_path / "half" / "training.json")
    assert 0 < facts["skipped_steps"] < 14 and facts["loss"][-1][1] < 0.8 * facts["loss"][0][1]


def test_a_signal_saves_before_stopping(train, tmp_path, monkeypatch):
    monkeypatch.setattr(
        Watcher, "on_step_begin", lambda self, args, state, *_, **__: self.stop() if state.global_step == 3 else None
    )
    with pytest.raises(tunecast.StageError, match="Stopped at step 4"):
        train("stopped", machine={"checkpoint_minutes": 9})
    assert [path.name for path in (tmp_path / "stopped" / "saved").glob("checkpoint*")] == ["checkpoint-4"]


@pytest.mark.full
def test_two_processes_give_the_adapter_of_one_at_the_same_effective_batch(job, store):
    def adapter(*overrides):
        result = tunecast.run(
            job, ["train.max_steps=12", "train.precision=fp32", *overrides], until="train", redo="train"
        )
        return shutil.copy(
            result.stages[-1].path / "adapter" / "adapter_model.safetensors", f"{len(overrides)}.safetensors"
        )

    assert 0 < distance(adapter("train.processes=2"), adapter()) < 1e-3


@pytest.mark.full
@pytest.mark.parametrize("second", ["own", "store"])
def test_two_nodes_with_one_store_or_two_give_the_adapter_of_one_and_node_0_exports(job, tmp_path, second):
    alike = ["train.max_steps=12", "train.precision=fp32"]
    command = ["run", job, *alike, "train.nodes=2", f"train.main_address=127.0.0.1:{processes.free_port()}"]
    other, _ = programs.start(
        *command,
        "train.node_rank=1",
        "--no-prefect",
        log=tmp_path / "log",
        env={"TUNECAST_STORE": str(tmp_path / second)},
    )
    # The gate would block so short a training.
    reply = programs.tunecast(*command, "--no-prefect", "--force")
    assert reply["ok"] and other.wait(120) == 0 and "Node 0 exports" in (tmp_path / "log").read_text()
    alone = tunecast.run(job, alike, until="train", redo="train").stages[-1].path
    weights = "adapter/adapter_model.safetensors"
    assert 0 < distance(job.parent / "out" / weights, alone / weights) < 1e-3
