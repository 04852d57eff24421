"""Settings that people bring from TRL, Axolotl and Unsloth, and what to tell them."""

OTHER_NAMES = {
    "r": "rank",
    "lora_alpha": "alpha",
    "num_train_epochs": "epochs",
    "optim": "optimizer",
    "load_best_model_at_end": "keep_best",
    "train_on_inputs": "train_on_prompt",
}
"""Taken as they are under `train`."""

_OURS = {
    "train.precision": "bf16 fp16 dtype torch_dtype",
    "train.base": "load_in_4bit qlora",
    "train.double_quant": "bnb_4bit_use_double_quant",
    "train.batch_size": "per_device_train_batch_size micro_batch_size",
    "train.learning_rate": "lr",
    "train.lr_scheduler_type": "lr_scheduler",
    "train.epochs": "num_epochs",
    "train.rank": "lora_r lora_rank",
    "train.target_modules": "lora_target_modules lora_target_linear",
    "train.modules_to_save": "lora_modules_to_save",
    "train.use_dora": "peft_use_dora",
    "train.use_rslora": "peft_use_rslora",
    "train.max_length": "sequence_len max_seq_length cutoff_len",
    "train.train_on_prompt": "completion_only_loss assistant_only_loss train_on_responses_only",
    "train.checkpoint_minutes": "save_steps save_strategy saves_per_epoch",
    "train.eval_steps": "eval_strategy evaluation_strategy evals_per_epoch",
    "train.seed": "random_state data_seed",
    "train.report_to": "wandb_project use_wandb use_tensorboard",
    "train.device": "use_cpu device_map",
    "train.gradient_checkpointing": "use_gradient_checkpointing",
    "data.train": "datasets dataset train_dataset",
    "data.eval": "test_datasets eval_dataset",
    "data.holdout": "val_set_size val_size test_size",
    "data.text": "dataset_text_field",
    "output": "output_dir",
    "model": "base_model model_name model_name_or_path",
    "name": "run_name",
}
_AUTOMATIC = {
    "batches hold no padding": "packing sample_packing eval_sample_packing padding_free group_by_length "
    "pad_to_sequence_len pad_to_multiple_of",
    "the same command resumes from the last checkpoint": "resume_from_checkpoint auto_resume_from_checkpoints",
    "the last two checkpoints are kept": "save_total_limit",
    "every step is logged": "logging_steps logging_strategy",
    "attention is chosen for the device": "flash_attention attn_implementation xformers_attention sdp_attention",
    "train.keep_best goes by held-out loss": "metric_for_best_model greater_is_better",
    "rows are prepared once, and cached": "dataset_num_proc dataset_prepared_path dataloader_num_workers "
    "remove_unused_columns per_device_eval_batch_size",
    "the base is NF4, computed in train.precision": "bnb_4bit_quant_type bnb_4bit_compute_dtype task_type",
}
_UNSUPPORTED = (
    "deepspeed load_in_8bit label_smoothing_factor adam_beta1 adam_beta2 adam_epsilon early_stopping_patience "
    "torch_compile tf32 use_liger_kernel loftq_config init_lora_weights bias lr_scheduler_kwargs optim_args "
    "loraplus_lr_ratio full_finetuning"
)

ADVICE = {
    **{key: f"Did you mean train.{ours}?" for key, ours in OTHER_NAMES.items()},
    **{key: f"Did you mean {ours}?" for ours, keys in _OURS.items() for key in keys.split()},
    **{key: f"It is automatic: {how}. Take it out." for how, keys in _AUTOMATIC.items() for key in keys.split()},
    **dict.fromkeys(_UNSUPPORTED.split(), "It is not supported. Take it out."),
    **dict.fromkeys(("push_to_hub", "hub_model_id"), "Use `tunecast push` after the run."),
}
