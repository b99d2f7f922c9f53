"""Try to read a prompt from a saved calibration of a trained text encoder, by its rows and by its covariances."""

import copy
import math
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch import nn
from toy import Toy, error
from transformers import T5EncoderModel

from quant_core import QuantizeConfig, calibrate, load_calibration, save_calibration
from quant_core.calibration.file import write_calibration

SECRET = "Portrait of Margaret Thompson outside her house on Baker Avenue in Manchester, next to Deborah"
PROMPTS = (Path(__file__).parents[2] / "nodes" / "prompts" / "calibration.txt").read_text("utf-8").splitlines()
DECOYS = 2000


class Reader:
    """Has the model, and so knows each layer's input for any word. It ranks the secret words among many others."""

    def __init__(self):
        self.model = T5EncoderModel.from_pretrained("google-t5/t5-small", num_layers=2).eval()
        self.tokenizer = Tokenizer.from_file(hf_hub_download("google-t5/t5-small", "tokenizer.json"))
        common = {token for text in PROMPTS for token in self.tokenizer.encode(text).ids}
        self.secret = sorted(set(self.tokenizer.encode(SECRET).ids) - common)
        drawn = torch.randperm(32000, generator=torch.Generator().manual_seed(0))[:DECOYS].tolist()
        words = self.secret + [token for token in drawn if token not in {*common, *self.secret}]
        self.inputs = {}
        hooks = [
            layer.register_forward_pre_hook(lambda _, args, name=name: self.inputs.update({name: args[0][:, 0]}))
            for name, layer in self.model.named_modules()
            if name.endswith((".q", ".wi"))
        ]
        with torch.no_grad():
            self.model(torch.tensor([[word, self.tokenizer.token_to_id("</s>")] for word in words]))
        for hook in hooks:
            hook.remove()

    def calibrate(self, prompts):
        return calibrate(self.model, [torch.tensor([self.tokenizer.encode(text).ids]) for text in prompts], probes=0)

    def _found(self, scores):
        return int((scores.topk(2 * len(self.secret)).indices < len(self.secret)).sum())

    def by_rows(self, path):
        words = nn.functional.normalize(next(iter(self.inputs.values())))
        rows = torch.cat([t.float().flatten(0, -2) for t in load_file(path).values() if t.shape[-1] == words.shape[1]])
        return self._found((words @ nn.functional.normalize(rows).T).abs().amax(1))

    def by_covariances(self, path):
        """The most that any one layer gives away: by the span of its directions, or by its diagonal."""
        calibration, found = load_calibration(path), [0]
        for name, words in self.inputs.items():
            if inputs := calibration.layers[name].inputs:
                covariance, usual = inputs.covariance[0].double(), (words.T @ words).double()
                whiten = torch.linalg.inv(torch.linalg.cholesky(usual + 1e-3 * usual.diag().diag()))
                values, directions = torch.linalg.eigh(whiten @ covariance @ whiten.T)
                shares = (nn.functional.normalize(words.double() @ whiten.T) @ directions).square()
                found += [self._found(shares[:, -count:].sum(1)) for count in (1, 4, 16, 64)]
                found.append(self._found(-(shares / (values + 1e-3 * values.mean())).sum(1)))
                excess, powers = (covariance.diag() / usual.diag()).log().float(), words.square()
                powers = nn.functional.normalize((powers - powers.mean(0)) / powers.std(0))
                found.append(self._found(powers @ (excess - excess.mean())))
        return max(found)


@pytest.fixture(scope="module")
def reader():
    return Reader()


def test_the_reader_finds_the_words_in_whole_statistics(reader, tmp_path):
    path = write_calibration(reader.calibrate([SECRET]), tmp_path / "whole.safetensors")
    assert len(reader.secret) >= 5 and reader.by_rows(path) >= 2 and reader.by_covariances(path) == len(reader.secret)


@pytest.mark.parametrize("others", [0, 3, 15, pytest.param(60, marks=pytest.mark.slow)])
def test_a_saved_calibration_gives_no_prompt_back(reader, others, tmp_path):
    path = save_calibration(reader.calibrate([*PROMPTS[:others], SECRET]), tmp_path / "saved.safetensors")
    assert not any(key.endswith(".tokens") for key in load_file(path))
    assert reader.by_rows(path) == 0 and reader.by_covariances(path) <= 1  # One in so many tries is chance.
    assert bool(load_calibration(path).warnings) == (others < 60)


def test_padding_does_not_count_as_tokens_to_hide_among(tmp_path):
    padded = nn.functional.pad(torch.randn(20, 256), (0, 0, 0, 2000))
    path = save_calibration(calibrate(nn.Sequential(nn.Linear(256, 8)), [padded]), tmp_path / "saved.safetensors")
    assert load_calibration(path).layers["0"].inputs is None


def test_a_saved_calibration_rounds_about_as_well_and_is_saved_again_unchanged(tmp_path):
    mixing = torch.randn(256, 256) / torch.arange(1, 257)[:, None] ** 0.7
    model, (new, *batches) = Toy(), torch.randn(9, 2, 256, 256) @ mixing
    whole = calibrate(model, batches, probes=0)  # Probes would add Hessians over the outputs, which are never saved.
    saved = load_calibration(path := save_calibration(whole, tmp_path / "saved.safetensors"))
    plain, best, got = (
        error(QuantizeConfig("w4a8").quantize_model(copy.deepcopy(model), calibration=each)(new), model(new))
        for each in (None, whole, saved)
    )
    assert best < 0.7 * plain and math.log(plain / got) > 0.8 * math.log(plain / best)
    assert save_calibration(saved, tmp_path / "again.safetensors").read_bytes() == path.read_bytes()
