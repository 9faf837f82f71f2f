"""The families that a GGUF file can hold, by their `model_type`."""

from qat.exporters.gguf.families import gemma, glm, gpt_oss, granite, lfm2, llama, mistral, qwen
from qat.exporters.gguf.families.base import Architecture, Projector

ARCHITECTURES: dict[str, tuple[Architecture, ...]] = {
    "llama": (llama.LLAMA,),
    "mistral": (llama.LLAMA,),
    "mixtral": (llama.LLAMA,),
    "ministral3": (mistral.MINISTRAL3,),
    "qwen2": (qwen.QWEN2, llama.LLAMA),
    "qwen3": (qwen.QWEN3,),
    "qwen3_moe": (qwen.QWEN3_MOE,),
    "qwen3_5_text": (qwen.QWEN3_5,),
    "qwen3_5_moe_text": (qwen.QWEN3_5_MOE,),
    "gemma2": (gemma.GEMMA2,),
    "gemma3_text": (gemma.GEMMA3,),
    "gemma4_text": (gemma.GEMMA4,),
    "gpt_oss": (gpt_oss.GPT_OSS,),
    "glm4": (glm.GLM4,),
    "glm4_moe": (glm.GLM4_MOE,),
    "lfm2": (lfm2.LFM2,),
    "lfm2_moe": (lfm2.LFM2_MOE,),
    "granite": (granite.GRANITE,),
    "granitemoehybrid": (granite.GRANITE4, granite.GRANITE4_HYBRID, granite.GRANITE4_MOE),
    "phi3": (llama.PHI3,),
    "smollm3": (llama.SMOLLM3,),
    "gpt2": (llama.GPT2,),
}
"""The candidates for each language model. It is written as the first that can compute it."""

PROJECTORS: dict[str, Projector] = {
    "gemma3": gemma.GEMMA3_TOWER,
    "gemma4": gemma.GEMMA4_TOWER,
    "mistral3": mistral.PIXTRAL,
    "qwen3_5": qwen.QWEN3_5_TOWER,
    "qwen3_5_moe": qwen.QWEN3_5_TOWER,
}
"""The vision tower of each multimodal model."""
