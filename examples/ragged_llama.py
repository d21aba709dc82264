"""Generates from SmolLM2 on a ragged batch, with xfused's ops and PyTorch's matmul and attention.

    python examples/ragged_llama.py [--device cpu|cuda|xla] [--dtype bfloat16]

Only attention sees padding. Every other step of the prefill works on the real tokens alone.
"""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import xfused

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "Hi!",
    "What is the capital of France?",
    "Explain, in one sentence that a child could follow, why the sky is blue on a clear day.",
]

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class RaggedLlama:
    """Runs the weights of a transformers Llama that has no biases and plain RoPE."""

    @torch.no_grad()
    def __init__(self, model: Any) -> None:
        self.model, self.config = model, model.config
        self.fused_weights = [
            (
                torch.cat([getattr(layer.self_attn, f"{x}_proj").weight for x in "qkv"]),
                torch.cat([layer.mlp.gate_proj.weight, layer.mlp.up_proj.weight]),
            )
            for layer in model.model.layers
        ]

    def start(self, batches: int, capacity: int) -> None:
        """Gives each sequence one block of the paged cache, which attention can read as it is."""
        like = self.model.lm_head.weight
        shape = (batches, capacity, self.config.num_key_value_heads, self.config.head_dim)
        self.caches = [(like.new_zeros(shape), like.new_zeros(shape)) for _ in self.fused_weights]
        self.first_slots = torch.arange(batches, device=like.device) * capacity
        self.columns = torch.arange(capacity, device=like.device)

    def hidden(self, ids: Tensor, positions: Tensor, slots: Tensor, attend: Attend) -> Tensor:
        """The last hidden state of packed tokens."""
        config, body, eps = self.config, self.model.model, self.config.rms_norm_eps
        x = xfused.gather_rows(body.embed_tokens.weight, ids)
        residual = torch.zeros_like(x)
        for layer, (qkv_weight, gate_up_weight), (k_cache, v_cache) in zip(
            body.layers, self.fused_weights, self.caches, strict=True
        ):
            x, residual = xfused.fused_add_rms_norm(x, residual, layer.input_layernorm.weight, eps)
            q, _, _ = xfused.fused_qkv_rope(
                F.linear(x, qkv_weight),
                positions,
                num_heads=config.num_attention_heads,
                head_dim=config.head_dim,
                base=config.rope_parameters["rope_theta"],
                k_cache=k_cache,
                v_cache=v_cache,
                slot_mapping=slots,
            )
            x = layer.self_attn.o_proj(attend(q, k_cache.transpose(1, 2), v_cache.transpose(1, 2)))
            norm = layer.post_attention_layernorm
            x, residual = xfused.fused_add_rms_norm(x, residual, norm.weight, eps)
            x = layer.mlp.down_proj(xfused.swiglu(F.linear(x, gate_up_weight)))
        return xfused.fused_add_rms_norm(x, residual, body.norm.weight, eps)[0]

    @torch.no_grad()
    def prefill(self, input_ids: Tensor, seq_lens: Tensor, token_num: int | None = None) -> Tensor:
        """The logits that follow each right-padded prompt."""
        packing = xfused.get_padding_offset(input_ids, seq_lens, token_num=token_num)
        padded = input_ids.shape[1]
        # Counted from 1 while they are packed, so that a spare row's zero becomes -1: not cached.
        slots = self.first_slots[:, None] + self.columns[:padded]
        slots = xfused.remove_padding(slots + 1, packing) - 1

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            q = xfused.restore_padding(q, packing).transpose(1, 2)
            k, v = k[:, :, :padded], v[:, :, :padded]
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            return xfused.transpose_remove_padding(mixed, packing)

        hidden = self.hidden(packing.x_remove_padding, packing.position_ids, slots, attend)
        return self.model.lm_head(xfused.rebuild_padding(hidden, packing))

    @torch.no_grad()
    def decode(self, ids: Tensor, positions: Tensor) -> Tensor:
        """The logits that follow one more token per sequence. No shape depends on the step."""
        visible = (self.columns <= positions[:, None])[:, None, None]

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            mixed = F.scaled_dot_product_attention(q[:, :, None], k, v, visible, enable_gqa=True)
            return mixed.flatten(1)

        return self.model.lm_head(self.hidden(ids, positions, self.first_slots + positions, attend))

    def generate(
        self, input_ids: Tensor, seq_lens: Tensor, steps: int, token_num: int | None = None
    ) -> Iterator[Tensor]:
        """Yields the greedy token of every sequence, `steps` times."""
        self.start(len(input_ids), input_ids.shape[1] + steps)
        ids, positions = self.prefill(input_ids, seq_lens, token_num).argmax(-1), seq_lens
        for step in range(steps):
            if step:
                ids, positions = self.decode(ids, positions).argmax(-1), positions + 1
            if ids.device.type == "xla":  # it runs a graph when told that the graph is complete
                import torch_xla

                torch_xla.sync()
            yield ids


def main() -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()
    if options.device == "xla":
        import torch_xla  # noqa: F401

    tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="right")
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=options.dtype).to(options.device)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    ).to(options.device)
    steps = RaggedLlama(model).generate(batch.input_ids, batch.attention_mask.sum(1), 32)
    for question, ids in zip(QUESTIONS, torch.stack(list(steps), 1).tolist(), strict=True):
        print(f"> {question}\n{tokenizer.decode(ids).split(tokenizer.eos_token)[0]}")


if __name__ == "__main__":
    main()
