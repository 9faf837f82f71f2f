"""What to tell a user who has named a setting that does not exist. This imports no torch."""

import difflib
from collections.abc import Callable, Collection

_LIKENESS = 0.8
"""Below this ratio, two names are more often unrelated than one is a slip for the other."""

# For our settings, their names in transformers, TRL, PEFT, Unsloth, Axolotl, llm-compressor, mlx-lm
# and llama.cpp, and in our other commands. Where a name has two rows, a command takes the first
# whose setting it has.
_OTHER_NAMES = {
    "model": "model_name model_name_or_path model_id model_path pretrained hf_path m",
    "data": "dataset datasets dataset_name dataset_path data_path data_files train_file "
    "train_data train_dataset calibration_data calib_data",
    "data_config": "dataset_config dataset_config_name subset",
    "data_split": "dataset_split dataset_train_split split",
    "eval_data": "eval_dataset validation_file validation_data test_data",
    "text_column": "dataset_text_field text_field",
    "learn_prompts": "train_on_inputs train_on_prompt",
    "seq_len": "max_length max_seq_length max_seq_len sequence_len cutoff_len block_size "
    "context_length ctx_size seqlen",
    "output": "output_dir output_path out out_dir outfile save_dir save_path mlx_path o",
    "export": "format target runtime save_format export_format output_format",
    "format": "export target runtime save_format export_format output_format",
    "weights": "scheme quant quant_type quant_method quantization quantization_method qtype "
    "outtype weight_dtype preset format",
    "formats": "weights plan plans scheme schemes",
    "plans": "formats schemes",
    "plan": "recipe preset",
    "inputs": "activations activation acts act input_activations activation_dtype",
    "grads": "gradients",
    "kv": "kv_cache kv_cache_dtype kv_cache_scheme kv_bits cache_type_k cache_type_v",
    "exclude": "ignore skip skip_modules modules_to_not_convert",
    "stages": "method methods algorithm",
    "finetune": "sft tune",
    "teacher": "teacher_model teacher_model_name_or_path",
    "lr": "learning_rate",
    "epochs": "num_train_epochs num_epochs",
    "steps": "max_steps iters num_steps",
    "train_tokens": "tokens max_tokens num_tokens",
    "time": "max_time time_limit",
    "batch_size": "global_batch_size train_batch_size bs",
    "micro_batch_size": "per_device_train_batch_size",
    "warmup": "warmup_ratio",
    "optimizer": "optim",
    "lora_rank": "lora_r rank r",
    "activation_checkpointing": "gradient_checkpointing grad_checkpoint",
    "eval_every": "eval_steps steps_per_eval",
    "checkpoint_every": "save_steps save_every",
    "resume": "resume_from_checkpoint",
    "log_with": "report_to",
    "push_to_hub": "hub_model_id upload_repo",
    "max_tokens": "max_new_tokens n_predict",
    "temperature": "temp",
    "system": "system_prompt",
    "as_json": "json",
}

# Other tools' settings whose values ours would misread: our setting, their names, and the advice.
_ADVICE = (
    (
        "weights",
        "bits wbits w_bits q_bits group_size q_group_size load_in_4bit load_in_8bit",
        "{} names the bits and the group size at once, such as int4g32; see `qat formats`.",
    ),
    ("inputs", "abits a_bits act_bits", "{} takes a format, such as int8 or fp8."),
    (
        "batch_size",
        "gradient_accumulation_steps grad_accum",
        "{} counts all the sequences of a step, and gradients accumulate as needed.",
    ),
    (
        "calibration_tokens",
        "num_calibration_samples nsamples num_samples",
        "{} counts tokens, and not samples.",
    ),
    ("warmup", "warmup_steps", "{} takes a share of the steps, such as 0.1."),
    ("trainable", "lora use_lora use_peft qlora", "For adapters, give {} the value lora."),
    ("mixed_precision", "bf16 fp16 dtype torch_dtype", "{} takes bf16, fp16 or no."),
    ("parallel", "fsdp deepspeed", "To shard the model, give {} the value fsdp."),
    ("export", "gguf vllm mlx onnx", "Name the runtime as the value of {}."),
    ("format", "gguf vllm mlx onnx", "Name the runtime as the value of {}."),
    ("stages", "gptq awq smoothquant", "Name the methods in {}. By default these run already."),
    (
        "learn_prompts",
        "completion_only_loss assistant_only_loss mask_prompt",
        "Only the answers are learned, unless {} is given.",
    ),
    ("public", "private hub_private_repo", "A repository is private, unless {} is given."),
)


def suggestion(name: str, known: Collection[str], spell: Callable[[str], str]) -> str | None:
    """Return a sentence on what was meant by the unknown setting `name`, if that can be told.

    Args:
        name: With underscores for hyphens.
        known: The settings that there are.
        spell: Writes one of those as the user would give it.
    """
    name = name.lower()
    for ours, theirs, advice in _ADVICE:
        if ours in known and name in theirs.split():
            return advice.format(spell(ours))
    for ours, theirs in _OTHER_NAMES.items():
        if ours in known and name in theirs.split():
            return f"Did you mean {spell(ours)}?"

    meant = [ours for ours in known if ours.startswith(f"{name}_")]
    if not meant:
        meant = _closest(name, known)
    if not meant:
        return None
    return f"Did you mean {' or '.join(map(spell, meant))}?"


def _closest(name: str, known: Collection[str]) -> list[str]:
    """Return the setting of which `name` is a misspelling, under our name or another, if any."""
    settings = {}
    for ours in known:
        settings.update(dict.fromkeys(_OTHER_NAMES.get(ours, "").split(), ours))
    settings.update({ours: ours for ours in known})
    matches = difflib.get_close_matches(name, settings, n=1, cutoff=_LIKENESS)
    return [settings[match] for match in matches]
