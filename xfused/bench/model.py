"""Times a whole transformers model, plain against patched."""

import copy
import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import xfused
from xfused.bench.memory import peak_bytes
from xfused.bench.timing import Thunk, race

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PHASES = ("prefill", "decode", "train")
PLAIN, PATCHED, LIGER = "plain", "xfused", "Liger-Kernel"

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
_HEADS = ("num_attention_heads", "num_key_value_heads")
# Llamas with random weights, which need no download.
RANDOM_MODELS = {
    "random-1b": (32000, 2048, 5632, 22, 32, 4),
    "random-tiny": (256, 64, 176, 2, 4, 2),
}


@dataclass
class ModelMeasurement:
    phase: str
    contender: str
    milliseconds: float
    peak_bytes: int  # beyond the weights, and a decode step's cache


@dataclass
class Contender:
    model: Any
    # What it needs swapped in the model's Python module, and only while it runs.
    overrides: dict[str, Any] = field(default_factory=dict)

    def prepare(self, phase: str, forward: Callable[..., Any], ids: Tensor) -> Thunk:
        return self._isolated(self._isolated(lambda: _STEPS[phase](self.model, forward, ids))())

    def _isolated(self, thunk: Thunk) -> Thunk:
        if not self.overrides:
            return thunk
        return mock.patch.multiple(sys.modules[type(self.model).__module__], **self.overrides)(
            thunk
        )


def load_model(name: str, device: str, dtype: torch.dtype, layers: int | None = None) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

    if name in RANDOM_MODELS:
        config = LlamaConfig(**dict(zip(_SIZES + _HEADS, RANDOM_MODELS[name], strict=True)))
        torch.manual_seed(0)
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    else:
        config = AutoConfig.from_pretrained(name)
        model = AutoModelForCausalLM.from_pretrained(name, config=config, dtype=dtype).to(device)
    if layers is not None and layers < model.config.num_hidden_layers:
        del model.model.layers[layers:]
        model.config.num_hidden_layers = layers
    return model


def can_run_liger(model: Any) -> bool:
    is_llama_on_cuda = model.config.model_type == "llama" and model.device.type == "cuda"
    return is_llama_on_cuda and importlib.util.find_spec("liger_kernel") is not None


def _with_liger(model: Any) -> Contender:
    """The same three swaps as ours. Liger makes some for every Llama, which are undone here."""
    apply = importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_llama
    namespace = vars(sys.modules[type(model).__module__])
    before = dict(namespace)
    apply(cross_entropy=False, fused_linear_cross_entropy=False, model=model)
    changed = {name: namespace[name] for name in before if namespace[name] is not before[name]}
    namespace.update(before)
    return Contender(model, changed)


def contenders_for(model: Any) -> dict[str, Contender]:
    def twin() -> Any:
        return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})

    contenders = {PLAIN: Contender(model), PATCHED: Contender(twin())}
    xfused.patch(contenders[PATCHED].model)
    if can_run_liger(model):
        contenders[LIGER] = _with_liger(twin())
    return contenders


def _prefill(model: Any, forward: Callable[..., Any], ids: Tensor) -> Thunk:
    return lambda: forward(ids, use_cache=True, logits_to_keep=1).logits


def _decode(model: Any, forward: Callable[..., Any], ids: Tensor) -> Thunk:
    cache, token = model(ids, use_cache=True, logits_to_keep=1).past_key_values, ids[:, :1].clone()

    renamed = "cache" in inspect.signature(model.forward).parameters  # in newer transformers
    given = {"cache" if renamed else "past_key_values": cache}

    def step() -> Any:
        logits = forward(token, use_cache=True, **given).logits
        cache.crop(-1)
        return logits

    return step


def _train(model: Any, forward: Callable[..., Any], ids: Tensor) -> Thunk:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)  # all contenders share the weights

    def step() -> Any:
        loss = forward(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


_STEPS = {"prefill": _prefill, "decode": _decode, "train": _train}


def measure_phase(
    contenders: dict[str, Contender], phase: str, batch: int, tokens: int, compiled: bool
) -> list[ModelMeasurement]:
    plain = contenders[PLAIN].model
    device, generator = plain.device.type, torch.Generator().manual_seed(0)
    ids = torch.randint(plain.config.vocab_size, (batch, tokens), generator=generator).to(device)
    torch.compiler.reset()
    with torch.set_grad_enabled(phase == "train"):
        preparers = {}
        for name, contender in contenders.items():
            model = contender.model.train(phase == "train")
            forward = torch.compile(model, dynamic=False) if compiled else model
            preparers[name] = functools.partial(contender.prepare, phase, forward, ids)
        thunks = {name: prepare() for name, prepare in preparers.items()}
        results = {name: thunk().float() for name, thunk in thunks.items()}
        for name, result in results.items():
            # Loose, since each rounds differently in every layer.
            if not (result - results[PLAIN]).norm() <= 0.2 * results[PLAIN].norm():
                raise AssertionError(f"in {phase}, {name} computes something else")
        times = race(thunks, device)
        return [
            ModelMeasurement(phase, name, times[name] / 1000, peak_bytes(prepare, device))
            for name, prepare in preparers.items()
        ]
