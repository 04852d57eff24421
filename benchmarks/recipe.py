"""What users do by hand: TRL's SFTTrainer on a bitsandbytes NF4 model, and PEFT's merge_and_unload."""

import json
import shutil
from pathlib import Path

VARIANTS = {
    "grouped by length": {"train_sampling_strategy": "group_by_length"},
    "padding-free": {"padding_free": True},
}


def train(model, rows_file, batch, steps, variant, timer="clock", checkpointing="", rate=2e-5):
    import datasets
    import peft
    import torch
    import transformers
    import trl

    from benchmarks import clock
    from tunecast.model import hardware

    chosen = hardware.Device.choose()
    device, precision, dtype = chosen.type, chosen.precision, chosen.dtype
    packing = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(
        model, quantization_config=packing, dtype=dtype, device_map=device, use_kernels=False
    )
    settings = trl.SFTConfig(
        str(Path(rows_file).with_name("recipe")), per_device_train_batch_size=int(batch), max_steps=int(steps),
        bf16=precision == "bf16", fp16=precision == "fp16", use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=bool(checkpointing), pad_to_multiple_of=None, max_length=None, save_strategy="no",
        learning_rate=rate, dataset_kwargs={"skip_prepare_dataset": True}, **VARIANTS[variant],
    )  # fmt: skip
    trainer = trl.SFTTrainer(
        base,
        settings,
        train_dataset=datasets.Dataset.from_list(json.loads(Path(rows_file).read_text())),
        peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[getattr(clock, timer)()],
    )
    for parameter in trainer.model.parameters() if precision == "fp16" else ():
        # TRL casts the adapter to bf16, which fp16's loss scaling cannot take.
        parameter.data = parameter.data.float() if parameter.requires_grad else parameter.data
    trainer.train()
    return trainer.model


def make_adapter(model, out):
    import peft
    import torch
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="auto")
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.01)
    adapted.save_pretrained(out)


def merge(model, adapter, out):
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="auto")
    peft.PeftModel.from_pretrained(base, adapter).merge_and_unload().save_pretrained(out)
    # The converter cannot read the tokenizer that transformers 5 saves, so the base's files are copied.
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(Path(model) / name, out)
