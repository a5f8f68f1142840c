"""Fine-tunes a small language model with LoRA. Only the adapters travel.

Each site's text is a share of Python's own help topics. The base model comes from the Hugging Face hub, or
from a folder. To use a result:

    adapted(name).load_state_dict(safetensors.torch.load_file(path), strict=False)
"""

from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from fedkeel import Site
from fedkeel.learning.torch import TorchLearner

TOKENS = 64
HELD_OUT = 16


def adapted(name: str) -> torch.nn.Module:
    lora = LoraConfig(
        task_type="CAUSAL_LM", r=4, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True
    )
    return get_peft_model(AutoModelForCausalLM.from_pretrained(name), lora)


def passages(site: Site) -> list[dict[str, torch.Tensor]]:
    """Some topics repeat others, so each paragraph is taken once."""
    paragraphs = dict.fromkeys(" ".join(p.split()) for text in topics.values() for p in text.split("\n\n"))
    tokenizer = AutoTokenizer.from_pretrained(site.config["model"])
    rows = tokenizer(list(paragraphs)[site.index :: site.count], truncation=True, max_length=TOKENS)[
        "input_ids"
    ]
    return [{"input_ids": row, "labels": row} for row in map(torch.tensor, rows) if len(row) == TOKENS]


def build(site: Site) -> TorchLearner:
    torch.manual_seed(site.seed)
    text = passages(site)
    return TorchLearner(
        adapted(site.config["model"]),
        optimizer=torch.optim.AdamW,
        train_data=DataLoader(text[HELD_OUT:], batch_size=4, shuffle=True),
        evaluate_data=DataLoader(text[:HELD_OUT], batch_size=4),
        steps=site.config["steps"],
        weight=lambda batch: batch["labels"].numel(),
        share="trainable",
    )
