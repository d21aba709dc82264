"""Rotates the real q and k of every SmolLM2 layer with xfused, and compares with transformers."""

import torch
from transformers import AutoModel, AutoTokenizer
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import xfused

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

torch.set_grad_enabled(False)
model = AutoModel.from_pretrained(NAME, dtype=torch.float32)
ids = AutoTokenizer.from_pretrained(NAME)("Rotary embeddings turn each pair of features.").input_ids
hidden_states = model(torch.tensor([ids]), output_hidden_states=True).hidden_states

config = model.config
positions = torch.arange(len(ids))[None]
their_tables = model.rotary_emb(hidden_states[0], positions)
cos, sin = xfused.fused_get_rotary_embedding(
    positions, config.head_dim, scaling=config.rope_parameters
)

for layer, hidden in zip(model.layers, hidden_states, strict=False):
    normed = layer.input_layernorm(hidden)
    q = layer.self_attn.q_proj(normed).unflatten(-1, (-1, config.head_dim))
    k = layer.self_attn.k_proj(normed).unflatten(-1, (-1, config.head_dim))
    with xfused.strict():  # an error, rather than a fallback, if the kernel is missing
        ours = xfused.fused_rope(q, k, cos=cos, sin=sin)
    torch.testing.assert_close(ours, apply_rotary_pos_emb(q, k, *their_tables, unsqueeze_dim=2))

print(xfused.explain(xfused.fused_rope, q, k, cos=cos, sin=sin))
print(f"all {len(model.layers)} layers match transformers")
