"""The padding-free example generates what transformers does, on every device."""

import copy
import runpy

import pytest
import torch

import xfused
from tests.targets import ROOT
from tests.xla_metrics import run_pending, xla_activity

transformers = pytest.importorskip("transformers")
example = runpy.run_path(str(ROOT / "examples/ragged_llama.py"))
RaggedLlama = example["RaggedLlama"]

IDS = torch.randint(97, (3, 7), generator=torch.Generator().manual_seed(0))
LENGTHS = torch.tensor([7, 1, 4])


@pytest.fixture(scope="module")
def small_model():
    config = transformers.LlamaConfig(
        vocab_size=97,
        hidden_size=64,
        intermediate_size=88,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return transformers.LlamaForCausalLM(config).eval()


def greedy_alone(model, input_ids, lengths, steps):
    """Each sequence on its own, with no padding, and past any end-of-text token."""
    options = {"max_new_tokens": steps, "do_sample": False, "eos_token_id": None}
    return [
        model.generate(row[None, :n], attention_mask=torch.ones(1, n), **options)[0, n:].tolist()
        for row, n in zip(input_ids, lengths.tolist(), strict=True)
    ]


@pytest.mark.model
def test_real_weights_give_the_same_greedy_tokens():
    tokenizer = transformers.AutoTokenizer.from_pretrained(example["NAME"], padding_side="right")
    model = transformers.AutoModelForCausalLM.from_pretrained(example["NAME"], dtype=torch.float32)
    chats = [[{"role": "user", "content": question}] for question in example["QUESTIONS"]]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    lengths = batch.attention_mask.sum(1)
    with xfused.strict():
        ours = torch.stack(list(RaggedLlama(model).generate(batch.input_ids, lengths, 16)), 1)
    assert ours.tolist() == greedy_alone(model, batch.input_ids, lengths, 16)
    assert "Paris" in tokenizer.decode(ours[1])


@pytest.mark.parametrize("token_num", [None, 16])
def test_the_same_code_runs_on_every_device(target, small_model, token_num):
    llama = RaggedLlama(copy.deepcopy(small_model).to(target.device))
    with xfused.strict():
        steps = list(llama.generate(IDS.to(target.device), LENGTHS.to(target.device), 8, token_num))
    assert torch.stack(steps, 1).tolist() == greedy_alone(small_model, IDS, LENGTHS, 8)


@pytest.mark.only_on("xla")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_xla_compiles_nothing_after_warm_up(target, small_model, dtype):
    llama = RaggedLlama(copy.deepcopy(small_model).to("xla", dtype))
    run_pending()

    def generate(lengths):
        return llama.generate(IDS.to("xla"), lengths.to("xla"), 19, token_num=16)

    steps = generate(LENGTHS)
    tokens = [next(steps) for _ in range(3)]
    with xla_activity() as decoding:
        tokens += steps
    assert (decoding.compilations, decoding.executions) == (0, 16)
    with xla_activity() as other_lengths:
        tokens += generate(torch.tensor([2, 6, 3]))
    for activity in (decoding, other_lengths):
        assert (activity.compilations, activity.fallbacks, activity.transfers_to_host) == (0, [], 0)


@pytest.mark.only_on("cuda")
def test_a_decode_step_replays_from_a_cuda_graph(target, small_model):
    llama = RaggedLlama(copy.deepcopy(small_model).cuda())
    llama.start(3, 16)
    positions = LENGTHS.cuda()
    ids = llama.prefill(IDS.cuda(), positions).argmax(-1)
    llama.decode(ids, positions)  # the warm-up writes what the first replay will
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), xfused.strict():
        ids.copy_(llama.decode(ids, positions).argmax(-1))
        positions += 1
    steps = [ids.clone()]
    for _ in range(7):
        graph.replay()
        steps.append(ids.clone())
    assert torch.stack(steps, 1).tolist() == greedy_alone(small_model, IDS, LENGTHS, 8)
