"""A task says what a model is for: how its data is read, and what its loss and metrics are."""

from typing import TYPE_CHECKING

from qat.utils.registry import Registry

if TYPE_CHECKING:
    from qat.tasks.base import Task

# A model gets the first task that recognises it.
TASKS: Registry["Task"] = Registry(
    "task",
    ("image-text-to-text", "qat.tasks.image_text:ImageTextToText"),
    ("causal-lm", "qat.tasks.causal_lm:CausalLM", "text-generation"),
    ("speech-seq2seq", "qat.tasks.seq2seq:SpeechSeq2Seq"),
    ("seq2seq", "qat.tasks.seq2seq:Seq2Seq", "translation", "summarization"),
    ("masked-lm", "qat.tasks.encoders:MaskedLM", "fill-mask"),
    ("text-classification", "qat.tasks.classification:TextClassification", "text-ranking"),
    ("token-classification", "qat.tasks.encoders:TokenClassification"),
    ("image-classification", "qat.tasks.classification:ImageClassification"),
    ("audio-classification", "qat.tasks.classification:AudioClassification"),
    ("ctc", "qat.tasks.encoders:Ctc"),
    ("embeddings", "qat.tasks.embeddings:TextEmbeddings", "feature-extraction"),
    ("image-embeddings", "qat.tasks.embeddings:ImageEmbeddings", "image-feature-extraction"),
)
