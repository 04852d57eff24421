"""Loads a base model in the form that training sees, whole or one layer at a time."""

import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from transformers.pytorch_utils import Conv1D

from tunecast.errors import InputError
from tunecast.model import nf4
from tunecast.model.base import Base, Layout, canonical, stored_in_4bit
from tunecast.model.weights import Checkpoint, with_rows


def read_config(folder: Path, trust_remote_code: bool) -> Any:
    try:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except (ValueError, KeyError, OSError) as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                "The model can be loaded only by running Python code from its repository, which is off by default. "
                "If you have read that code and trust it, set trust_remote_code=true."
            ) from error
        raise InputError(
            f"transformers {transformers.__version__} cannot read the model's config.json: {str(error).splitlines()[0]}"
        ) from error


def skeleton(folder: Path, trust_remote_code: bool) -> Any:
    """The model's modules, with no memory behind their parameters."""
    config = read_config(folder, trust_remote_code)
    try:
        with init_empty_weights():
            model = transformers.AutoModelForCausalLM.from_config(
                config, trust_remote_code=trust_remote_code, dtype=torch.float32, **_attention(config)
            )
    except ValueError as error:
        raise InputError(f"The architecture {config.model_type} is not a causal language model.") from error
    model.tie_weights()
    return model.eval()


def layout_of(model: Any) -> Layout:
    names = {module: canonical(name) for name, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    linear = {
        name: each for each, name in names.items() if isinstance(each, torch.nn.Linear | Conv1D) and each is not head
    }
    return Layout(
        rounded=sorted(linear),
        transposed=sorted(name for name, module in linear.items() if isinstance(module, Conv1D)),
        embedding=names[embedding],
        head=names[head],
        tied=head.weight is embedding.weight,
    )


def packable(model: Any) -> int:
    """How many of its parameters bitsandbytes would hold in 4 bits."""
    rounded = set(layout_of(model).rounded)
    return sum(module.weight.numel() for name, module in model.named_modules() if canonical(name) in rounded)


def load(base: Base, rows: int, device: str, dtype: torch.dtype, packed: bool | None = None, fsdp: bool = False) -> Any:
    """`packed` keeps NF4 weights in 4 bits, as on a GPU.

    On a CPU they are expanded once: that is faster, and an evaluation pass there can repack a bitsandbytes
    layer for good, after which no gradient flows through it.
    """
    folder = base.weights.path
    packed = device == "cuda" if packed is None else packed
    prequantized = stored_in_4bit(folder)
    # cuDNN's attention builds a graph for each new shape, and nearly every batch has one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    options = _attention(read_config(folder, base.trust_remote_code))
    if base.form == "nf4" and packed and not prequantized:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=base.double_quant,
            bnb_4bit_compute_dtype=dtype,
            bnb_4bit_quant_storage=dtype if fsdp else torch.uint8,
        )
    # Loaded as stored, because rounding to NF4 from another 16-bit type would give other values than the merge's.
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype="auto",
        device_map={"": torch.cuda.current_device() if device == "cuda" else "cpu"},
        trust_remote_code=base.trust_remote_code,
        weights_only=True,
        output_loading_info=True,
        **options,
    )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"The model's config declares {len(missing)} tensors that its weights lack, such as {missing[0]}."
        )
    layout = layout_of(model)
    rounded = set() if packed else nf4.rounded_modules(base, layout)
    for name, module in list(model.named_modules()):
        if hasattr(module, "compute_dtype"):
            module.compute_dtype = dtype
            if not packed:
                model.set_submodule(name, _expanded(module, dtype))
        elif canonical(name) in rounded:
            module.weight.data = nf4.as_training_saw(module.weight.data, canonical(name), layout, base).to(dtype)
    if not packed:
        model.is_loaded_in_4bit = model.is_quantized = False
        model.hf_quantizer = model.quantization_method = None
    _resize(model, rows)
    if hasattr(embedding := model.get_input_embeddings(), "scalar_embed_scale"):
        # Gemma's scale is rounded to the stored type on loading, and llama.cpp's is not.
        embedding.embed_scale = torch.tensor(embedding.scalar_embed_scale, device=model.device)
    for parameter in model.parameters():
        if parameter.is_floating_point() and not hasattr(parameter, "quant_state"):
            parameter.data = parameter.data.to(dtype)
    return model.requires_grad_(False)


def load_by_layer(base: Base, rows: int) -> Any:
    """A float32 model on the CPU whose decoder layers are read from disk for each pass, and dropped after it."""
    model = skeleton(base.weights.path, base.trust_remote_code)
    layout, checkpoint = layout_of(model), Checkpoint.of_model(base.weights.path)
    rounded = nf4.rounded_modules(base, layout)

    def values(name: str) -> torch.Tensor:
        weight, (module, _, kind) = checkpoint.parameter(name), name.rpartition(".")
        rounds = module in rounded and kind == "weight"
        return nf4.as_training_saw(weight, module, layout, base) if rounds else weight.float()

    layers = [
        each for each in model.modules() if isinstance(each, transformers.modeling_layers.GradientCheckpointingLayer)
    ]
    in_layers = {id(parameter) for layer in layers for parameter in layer.parameters()}
    names = {}
    for name, parameter in list(model.named_parameters()):
        data = torch.zeros(()).expand(parameter.shape) if id(parameter) in in_layers else values(canonical(name))
        holder, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(holder), attribute, real := torch.nn.Parameter(data, requires_grad=False))
        names[id(real)] = canonical(name)
    model.tie_weights()
    for layer in layers:
        own = list(layer.parameters())

        def fill(*_: Any, own: list[Any] = own) -> None:
            for parameter in own:
                parameter.data = values(names[id(parameter)])

        def drop(*_: Any, own: list[Any] = own) -> None:
            for parameter in own:
                parameter.data = torch.zeros(()).expand(parameter.shape)

        layer.register_forward_pre_hook(fill)
        layer.register_forward_hook(drop)
    _resize(model, rows)
    return model


def with_adapter(model: Any, folder: Path) -> Any:
    import peft

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        try:
            return peft.PeftModel.from_pretrained(model, str(folder), torch_device=str(model.device)).eval()
        except (UserWarning, RuntimeError, ValueError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            said = " ".join(str(error).split())[:400]
            raise InputError(f"The adapter does not fit this base model: {said}") from error


def _attention(config: Any) -> dict[str, Any]:
    """PyTorch's fused attention cannot cap logits, as Gemma 2 does."""
    return {"attn_implementation": "eager"} if getattr(config.get_text_config(), "attn_logit_softcapping", None) else {}


def _expanded(module: Any, dtype: torch.dtype) -> torch.nn.Linear:
    linear = torch.nn.Linear(module.in_features, module.out_features, bias=False, device="meta")
    linear.weight = torch.nn.Parameter(nf4.expand(module.weight.data, module.weight.quant_state).to(dtype))
    linear.bias = module.bias
    return linear


def _resize(model: Any, rows: int) -> None:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    for parameter in {embedding.weight, *head.parameters()}:
        parameter.data = with_rows(parameter.data, rows)
    embedding.num_embeddings = head.out_features = model.config.get_text_config().vocab_size = rows
