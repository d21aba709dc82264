"""A patched model computes what the plain one does, and works with the rest of the stack."""

import copy
import inspect
import pickle
from collections import Counter

import pytest
import torch
from torch.utils import _pytree as pytree

import xfused
from tests.xla_metrics import run_pending
from xfused import policy

transformers = pytest.importorskip("transformers")

FAMILIES = {
    "llama": (5, "swiglu"),
    "mistral": (5, "swiglu"),
    "qwen2": (5, "swiglu"),
    "qwen3": (9, "swiglu"),
    "gemma2": (9, "geglu"),
    "gemma3_text": (13, "geglu"),
}
each_family = pytest.mark.parametrize("family", FAMILIES)
IDS = torch.randint(3, 97, (2, 7), generator=torch.Generator().manual_seed(0))


def tiny(family="llama", **changes):
    sizes = {
        "vocab_size": 97,
        "hidden_size": 32,
        "intermediate_size": 40,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
    }
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes | tokens | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():  # as initialised, norms are 1 and positions barely matter
        torch.nn.init.normal_(parameter, std=0.3)
    return model


def pair(*args, **changes):
    plain, patched = tiny(*args, **changes), tiny(*args, **changes)
    xfused.patch(patched)
    return plain, patched


def ops_run_by(model):
    cells = []
    with policy.scoped(observer=cells.append), torch.no_grad():
        model(IDS)
    return {cell.op for cell in cells}


def training_step(model, ids=IDS):
    model.zero_grad()
    out = model.train()(ids, labels=ids, use_cache=False)
    out.loss.backward()
    return out.logits, [p.grad for p in model.parameters() if p.requires_grad]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5, check_device=False)


@each_family
def test_it_reports_what_it_swapped(family):
    model, (norms, gate) = tiny(family), FAMILIES[family]
    random_state = torch.get_rng_state()
    swapped = xfused.patch(model)
    assert Counter(swapped.values()) == {"rms_norm": norms, gate: 2, "fused_rope": 2}
    assert swapped["model.layers.1.self_attn"] == "fused_rope"
    assert ops_run_by(model) == {"rms_norm", gate, "fused_rope"}
    assert xfused.patch(model) == swapped
    assert xfused.unpatch(model) == list(swapped)
    assert (ops_run_by(model), xfused.unpatch(model)) == (set(), [])
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.only_on("cpu", "cuda")
@each_family
def test_training(target, family):
    plain, patched = pair(family)
    with xfused.strict():
        actual = training_step(patched.to(target.device), IDS.to(target.device))
    assert_same(actual, training_step(plain))


@pytest.mark.only_on("xla")
@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_training_on_xla(target, family):
    plain, patched = (model.to("xla") for model in pair(family, num_hidden_layers=1))
    with xfused.strict():
        steps = [training_step(model, IDS.to("xla")) for model in (patched, plain)]
    run_pending()
    assert_same(*pytree.tree_map(torch.Tensor.cpu, steps))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@each_family
def test_generate_with_left_padding(family, cache):
    mask = torch.tensor([[0, 0, 0, 1, 1, 1, 1], [1] * 7])
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    expected, actual = (
        model.eval().generate(IDS, attention_mask=mask, cache_implementation=cache, **options)
        for model in pair(family)
    )
    assert torch.equal(actual.sequences, expected.sequences)
    assert_same(actual.logits, expected.logits)


def test_scaled_rope():
    scaling = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}
    plain, patched = pair(rope_parameters=scaling)
    assert_same(patched(IDS).logits, plain(IDS).logits)


def test_other_models_of_the_class_are_untouched():
    earlier = tiny()
    xfused.patch(tiny())
    assert ops_run_by(earlier) == ops_run_by(tiny()) == set()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_independent(clone):
    plain, patched = pair("qwen3")
    twin = clone(patched)
    xfused.unpatch(patched)
    for parameter in patched.parameters():
        parameter.detach().zero_()
    assert len(ops_run_by(twin)) == 3
    assert_same(twin(IDS).logits, plain(IDS).logits)


def test_saving_and_introspection(tmp_path):
    plain, patched = pair("gemma2")
    assert repr(patched) == repr(plain)
    signatures = (inspect.signature(m.model.layers[0].self_attn.forward) for m in (plain, patched))
    assert len(set(signatures)) == 1
    patched.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert ops_run_by(loaded) == set()


def test_attention_weights_are_still_recorded():
    models = pair()
    for model in models:
        model.set_attn_implementation("eager")
    expected, actual = (model(IDS, output_attentions=True).attentions for model in models)
    assert len(actual) == 2
    assert_same(actual, expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    plain, patched = pair("qwen3")
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(training_step(patched), training_step(plain))


@pytest.mark.parametrize("precision", ["autocast", "bfloat16"])
@each_family
def test_half_precision_is_as_close_to_float32_as_the_plain_model(family, precision):
    def flat(step):
        return torch.cat([each.flatten().float() for each in (step[0], *step[1])])

    exact, steps = flat(training_step(tiny(family))), []
    for model in pair(family):
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
            steps.append(training_step(model if precision == "autocast" else model.bfloat16()))
    assert steps[0][0].dtype == steps[1][0].dtype
    theirs, ours = ((flat(step) - exact).norm() for step in steps)
    assert ours < 1.5 * theirs


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_float32_norm_in_a_bfloat16_model_keeps_its_result_dtype(family):
    x = torch.randn(3, 32).bfloat16()
    expected, actual = (model.model.norm(x) for model in pair(family))
    torch.testing.assert_close(actual, expected, rtol=2**-7, atol=0)


@pytest.mark.parametrize("patch_first", [False, True])
def test_lora(patch_first):
    peft = pytest.importorskip("peft")

    def adapted(model):
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        torch.manual_seed(1)
        return peft.get_peft_model(model, config)

    plain, patched = adapted(tiny()), adapted(pair()[1] if patch_first else tiny())
    if not patch_first:
        xfused.patch(patched)
    assert len(ops_run_by(patched)) == 3
    assert_same(training_step(patched), training_step(plain))


def test_offloaded_weights():
    accelerate = pytest.importorskip("accelerate")
    offloaded = accelerate.cpu_offload(tiny(), execution_device="cpu")
    xfused.patch(offloaded)
    assert len(ops_run_by(offloaded)) == 3
    assert_same(offloaded(IDS).logits, tiny()(IDS).logits)
    xfused.unpatch(offloaded)
    assert ops_run_by(offloaded) == set()


def test_a_model_on_the_meta_device():
    with torch.device("meta"):
        assert len(xfused.patch(tiny("mistral"))) == 9


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_compiled_as_one_graph(family):
    torch.compiler.reset()
    plain, patched = pair(family, num_hidden_layers=1)
    patched.compile(fullgraph=True, backend="aot_eager")
    for length in (1, 7, 64):
        ids = torch.randint(3, 97, (2, length))
        results = []
        for model in (patched, plain):
            logits = model(ids, use_cache=False).logits
            results.append(
                (logits, torch.autograd.grad(logits.sin().mean(), [*model.parameters()]))
            )
        assert_same(*results)


@pytest.mark.parametrize("activation", ["gelu", "gelu_new", "swish"])
def test_the_activation_is_the_models_own(activation):
    plain, patched = pair(hidden_act=activation)
    assert_same(training_step(patched), training_step(plain))


def test_an_unknown_activation_is_left_alone():
    plain, patched = tiny(hidden_act="relu"), tiny(hidden_act="relu")
    with pytest.warns(UserWarning, match="LlamaMLP, because xfused has no gated form of ReLU"):
        assert set(xfused.patch(patched).values()) == {"rms_norm", "fused_rope"}
    assert_same(patched(IDS).logits, plain(IDS).logits)


def test_later_changes_to_the_activation_count():
    models = pair()
    for model in models:
        model.model.layers[0].mlp.act_fn = torch.nn.Tanh()
        model.model.layers[1].mlp.act_fn.register_forward_hook(lambda module, args, out: -out)
    assert_same(*(model(IDS).logits for model in models))


@pytest.mark.parametrize(
    ("owner", "name", "op"),
    [("LlamaRMSNorm", "forward", "rms_norm"), (None, "apply_rotary_pos_emb", "fused_rope")],
)
def test_code_that_someone_replaced_is_left_alone(monkeypatch, owner, name, op):
    from transformers.models.llama import modeling_llama

    xfused.patch(tiny())
    holder = getattr(modeling_llama, owner) if owner else modeling_llama
    monkeypatch.setattr(holder, name, lambda a, b, *tables: (a, b) if tables else b)
    plain, patched = tiny(), tiny()
    with pytest.warns(UserWarning, match="not the function that xfused knows"):
        assert op not in xfused.patch(patched).values()
    assert_same(patched(IDS).logits, plain(IDS).logits)


def test_a_name_proves_nothing():
    model = tiny()
    real = type(model.model.norm)
    members = {"forward": lambda self, x: x, "__module__": real.__module__}
    model.model.norm = type("LlamaRMSNorm", (real,), members)(32)
    model.model.layers[0].mlp.forward = torch.neg
    with pytest.warns(UserWarning, match="its forward has been replaced"):
        swapped = xfused.patch(model)
    assert not {"model.norm", "model.layers.0.mlp"} & set(swapped)


def test_unknown_models():
    with pytest.raises(ValueError, match=r"Llama, Mistral.* got Olmo2ForCausalLM"):
        xfused.patch(tiny("olmo2"))
    with pytest.raises(TypeError, match=r"expected a torch\.nn\.Module, got str"):
        xfused.patch("HuggingFaceTB/SmolLM2-135M")
