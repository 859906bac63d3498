"""Whole models from transformers, with random weights. At the "check" size they have one thin layer."""

from __future__ import annotations

import copy
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fuser
from tools.checks.judging import LIMITS, attempt, require
from tools.checks.workers import Record

EMBEDDING_LIMIT = 1e-4
BATCHES = {
    "check": (2, 16),
    "cpu": (2, 16),
    "gpu": (32, 128),
}  # sequences or images, and their length or side


class Encoder(nn.Module):
    """all-MiniLM-L6-v2 as sentence-transformers runs it: a BERT, a masked mean, and a unit norm."""

    def __init__(self, bert: nn.Module) -> None:
        super().__init__()
        self.bert = bert

    def forward(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor | None = None) -> Any:
        states = self.bert(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        mask = attention_mask[..., None]
        embeddings = F.normalize((states * mask).sum(1) / mask.sum(1))
        if labels is None:
            return embeddings
        return {"loss": F.cross_entropy(20 * embeddings, labels[:, 0] % embeddings.shape[1])}


def _widths(small: bool, hidden: int, inner: int, heads: int, layers: int, vocabulary: int) -> Record:
    names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers", "vocab_size")
    return dict(zip(names, (64, 96, 2, 1, 97) if small else (hidden, inner, heads, layers, vocabulary)))


def minilm(hf: Any, small: bool) -> nn.Module:
    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = hf.BertConfig(**_widths(small, 384, 1536, 12, 6, 30522), **rates)
    return Encoder(hf.BertModel(config, add_pooling_layer=False))


def llama(hf: Any, small: bool) -> nn.Module:
    widths = _widths(small, 512, 1376, 8, 2, 32000)
    return hf.LlamaForCausalLM(
        hf.LlamaConfig(**widths, num_key_value_heads=1 if small else 2, use_cache=False)
    )


def gpt2(hf: Any, small: bool) -> nn.Module:
    widths = _widths(small, 768, 3072, 12, 2, 50257)
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    others = {"n_inner": widths.pop("intermediate_size"), "bos_token_id": 1, "eos_token_id": 2}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**widths, **rates, **others, use_cache=False))


def resnet(hf: Any, small: bool) -> nn.Module:
    widths = [16] if small else [64, 128, 256]
    config = hf.ResNetConfig(
        embedding_size=widths[0], hidden_sizes=widths, depths=[1] * len(widths), layer_type="basic"
    )
    return hf.ResNetForImageClassification(config)


MODELS = {make.__name__: make for make in (minilm, resnet, llama, gpt2)}


@dataclass(frozen=True)
class Run:
    """A model on a batch. In training it runs under autocast, and otherwise in float32."""

    model: nn.Module
    batch: dict[str, Tensor]
    options: Record
    training: bool

    @classmethod
    def of(cls, name: str, size: str, device: str, options: Record, training: bool) -> Run:
        import transformers

        torch.manual_seed(0)
        model, (count, length) = MODELS[name](transformers, size == "check"), BATCHES[size]
        if name == "resnet":
            batch = {"pixel_values": torch.randn(count, 3, length, length), "labels": torch.arange(count) % 2}
        else:
            ids = torch.randint(3, 97, (count, length))
            batch = {"input_ids": ids, **({"labels": ids} if training else {})}
        if name == "minilm":  # the others have no padding, and so may take another attention kernel
            batch["attention_mask"] = (torch.arange(length) < torch.randint(4, length, (count, 1))).long()
        on_device = {key: tensor.to(device) for key, tensor in batch.items()}
        return cls(model.to(device).train(training), on_device, options, training)

    @property
    def device(self) -> str:
        return next(self.model.parameters()).device.type

    def contender(self, name: str) -> nn.Module:
        """Each has weights of its own."""
        model, extra = copy.deepcopy(self.model), {"mode": "reduce-overhead"} if name == "graphs" else {}
        if name in ("fuser", "graphs"):
            return torch.compile(model, backend="fuser", options=self.options | extra)
        return torch.compile(model) if name == "inductor" else model

    def step(self, model: nn.Module, autocast: bool = True) -> Tensor:
        if not self.training:
            with torch.no_grad():
                return model(**self.batch)
        model.zero_grad()
        with torch.autocast(self.device, torch.bfloat16, enabled=autocast):
            loss = model(**self.batch)["loss"]
        loss.backward()
        return loss.detach()

    def compare(self, against: list[str]) -> Record:
        """Inductor runs too, which leaves its kernels in its disk cache for the timing."""
        ours, eager = self.contender("fuser"), self.contender("eager")
        with fuser.profile() as seen:
            got = self.step(ours)
        calls = sorted(set(seen.library_calls))
        require(seen.launches, "no kernel ran")
        is_fused = any("_scaled_dot_product_" in call or "convolution" in call for call in calls)
        require(is_fused, f"it called neither fused attention nor a convolution: {calls}")
        if self.training:
            error = self._compare_training(ours, eager)
        else:
            error = (got - self.step(eager)).abs().max().item()
            require(error <= EMBEDDING_LIMIT, f"the embeddings are {error:.1e} from eager's")
        if "inductor" in against:
            attempt(lambda: self.step(self.contender("inductor")))
        return {"error": error, "launches": len(seen.launches), "library_calls": calls}

    def _compare_training(self, ours: nn.Module, eager: nn.Module) -> float:
        """Gradients and buffers against float32's, and then the losses of a few steps against eager's."""
        exact, limit = self.contender("eager"), LIMITS[torch.bfloat16]
        self.step(eager)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            self.step(exact, autocast=False)
        states = [[*(p.grad for p in m.parameters()), *m.buffers()] for m in (ours, eager, exact)]
        names = [name for name, _ in (*exact.named_parameters(), *exact.named_buffers())]
        # A gradient that is zero but for roundings, as a key's bias has, is judged beside the others.
        floor, worst = limit * statistics.mean(p.grad.norm().item() for p in exact.parameters()), 0.0
        for name, got, eagers, want in zip(names, *states, strict=True):
            error, allowed = (
                (x - want).float().norm() / (want.float().norm() + floor) for x in (got, eagers)
            )
            require(error <= limit + 2 * allowed, f"{name} has error {error:.1e}, and eager's {allowed:.1e}")
            worst = max(worst, error.item())
        optimizers = [torch.optim.SGD(model.parameters(), lr=1e-3) for model in (ours, eager)]
        for number in range(2):
            for optimizer in optimizers:
                optimizer.step()
            got, want = self.step(ours).item(), self.step(eager).item()
            require(abs(got - want) <= 2 * limit * (1 + want), f"loss {number} is {got}, and eager's {want}")
        return worst

    def time(self, against: list[str], steps: int) -> Record:
        """By the wall clock, since the host's share is part of a model's time."""

        def seconds(name: str) -> float:
            torch.compiler.reset()
            step = partial(self.step, self.contender(name))
            return statistics.median([self._on_the_wall(step, steps) for _ in range(5)][2:])

        others = ["graphs"] * (self.device == "cuda") + against
        return {"times": {"fuser": seconds("fuser")} | {n: attempt(partial(seconds, n)) for n in others}}

    def _on_the_wall(self, step: Callable[[], Tensor], steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            torch.compiler.cudagraph_mark_step_begin()
            step()
        if self.device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps
