"""Chats with images follow the rules of all chats."""

import json

import pytest
import transformers as hf
from PIL import Image

import tiny
from qat.data.options import DataOptions
from qat.tasks.image_text import ImageTextToText

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{% for p in m.content %}"
    "{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}<eos>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


@pytest.fixture
def split(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<image>"], True)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    vision = hf.CLIPVisionConfig(**sizes, num_hidden_layers=2, image_size=16, patch_size=4)
    config = hf.LlavaConfig(
        vision_config=vision,
        text_config=tiny.model().config,
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    processor = hf.LlavaProcessor(
        images, tokenizer, 4, "default", TEMPLATE, num_additional_image_tokens=1
    )
    processor.save_pretrained(tmp_path / "model")
    net = hf.LlavaForConditionalGeneration(config)
    net.name_or_path = str(tmp_path / "model")
    Image.new("RGB", (9, 9)).save(tmp_path / "a.png")

    def of_rows(rows):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        options, task = DataOptions(str(tmp_path / "rows.jsonl"), finetune=True), ImageTextToText()
        assert task.fitting_length(options, config, tokenizer) == 128
        return task.split(options, net, tokenizer), tokenizer

    return of_rows


def asking(text):
    return {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}


def answer(text, **others):
    return {"role": "assistant", "content": text, **others}


def test_every_wanted_answer_is_learned(split):
    turns = [asking("Who?"), answer("A heron"), asking("And?"), answer("No", weight=0)]
    row = {"images": ["a.png"] * 3, "messages": [*turns, asking("Sure?"), answer("Zoë")]}
    splits, tokenizer = split([row, row, row | {"label": False}])
    labels = splits.examples.batch([0])["labels"]
    assert tokenizer.decode(labels[labels >= 0]) == "A heron<eos>Zoë<eos>"
    assert splits.stop_tokens == (tokenizer.eos_token_id,)
    assert splits.left_out == {
        "answers that are marked as context only": 2,
        "rows that 'label' marks as unwanted": 1,
    }


def test_a_call_that_the_template_leaves_out_is_refused(split):
    call = answer("", tool_calls=[{"name": "zoom", "arguments": {}}])
    with pytest.raises(ValueError, match="--chat-template FILE"):
        split([{"image": "a.png", "messages": [asking("Who?"), call]}] * 2)
