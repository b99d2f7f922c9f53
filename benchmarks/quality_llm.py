"""A trained decoder LLM, used as diffusion models use one: its last hidden state is the encoding."""

from collections.abc import Sequence
from typing import Any

import torch
from quality_model import LibraryModelUnderTest, prompts, prose, signal_to_noise
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Decoder(LibraryModelUnderTest):
    title = "SmolLM2-135M: signal to noise of its output"
    columns = ("Prompts", "Prose")

    def __init__(self) -> None:
        model: Any = AutoModel.from_pretrained(MODEL, dtype=torch.float32, use_cache=False)
        super().__init__(model, [name for name, module in model.named_modules() if isinstance(module, nn.Linear)])
        self._tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
        self._tests = [
            self._tokenizer(texts, return_tensors="pt", padding=True) for texts in (prompts("test"), prose())
        ]
        self._expected = self._encode(model)

    def _encode(self, model: nn.Module) -> list[Tensor]:
        return [model(**test).last_hidden_state[test.attention_mask.bool()].double() for test in self._tests]

    def batches(self) -> list[Any]:
        """One prompt each, so that no padding is recorded."""
        return [self._tokenizer(text, return_tensors="pt").input_ids for text in prompts("calibration")]

    def scores(self, label: str, model: nn.Module) -> Sequence[float]:
        return list(map(signal_to_noise, self._expected, self._encode(model)))
