"""Times the prefill of ragged_llama.py against transformers on the same batch, padded.

python examples/ragged_prefill_timing.py [--dtype bfloat16] [--lengths 256 128 ...]
"""

import argparse
import statistics
import timeit

import torch
from ragged_llama import NAME, RaggedLlama
from transformers import AutoModelForCausalLM

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
parser.add_argument("--dtype", default="float32")
parser.add_argument("--lengths", type=int, nargs="+", default=[192, 128, 96, 64, 48, 32, 24, 16])
parser.add_argument("--repeats", type=int, default=5)
options = parser.parse_args()

torch.set_grad_enabled(False)
torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=options.dtype).to(options.device)
lengths, padded = torch.tensor(options.lengths, device=options.device), max(options.lengths)
ids = torch.randint(model.config.vocab_size, (len(lengths), padded), device=options.device)
llama = RaggedLlama(model)

# transformers generates from a batch that is padded on the left.
left_ids = torch.stack([row.roll(-n) for row, n in zip(ids, options.lengths, strict=True)])
positions = torch.arange(-padded, 0, device=options.device) + lengths[:, None]


def with_transformers() -> torch.Tensor:
    mask = positions >= 0
    output = model(left_ids, mask, positions.clamp(min=0), use_cache=True, logits_to_keep=1)
    return output.logits[:, -1].cpu()


def with_xfused() -> torch.Tensor:
    llama.start(len(lengths), padded)
    return llama.prefill(ids, lengths).cpu()


theirs, ours = with_transformers().float(), with_xfused().float()
assert (ours - theirs).norm() < 0.1 * theirs.norm()
rounds = [
    [timeit.timeit(run, number=1) for run in (with_transformers, with_xfused)]
    for _ in range(options.repeats)
]
slow, fast = (statistics.median(times) * 1e3 for times in zip(*rounds, strict=True))
print(f"lengths {options.lengths}: {sum(options.lengths)} tokens in {ids.numel()} positions")
print(f"transformers {slow:.0f} ms, xfused {fast:.0f} ms: {slow / fast:.2f}x")
