"""Models of transformers with `attn_implementation="attngen"`: logits against eager attention."""

import numpy as np
import pytest
import torch
import transformers
from transformers import masking_utils
from transformers.models.mllama import modeling_mllama

import attngen as ag
import attngen.torch
from attngen.torch import ops
from attngen.torch.model_masks import ModelMask, describe_mask
from tests.integration.dense_attention import assert_dense, on_cpu_only, on_cuda_only, qkv

attngen.torch.register_transformers()

SMALL = dict(
    vocab_size=99,
    hidden_size=32,
    intermediate_size=32,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    pad_token_id=0,
    eos_token_id=None,
    # Large enough for sharp scores, so that a wrong mask, cap or sink shows.
    initializer_range=0.3,
)
EXPERTS = dict(num_local_experts=2, num_experts_per_tok=2)
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SMALL),
    "gemma2": lambda: transformers.Gemma2Config(
        **SMALL, sliding_window=8, attn_logit_softcapping=2.0, query_pre_attn_scalar=9
    ),
    "gpt_oss": lambda: transformers.GptOssConfig(**SMALL, **EXPERTS, sliding_window=8),
    "llama4": lambda: transformers.Llama4TextConfig(
        **SMALL, **EXPERTS, intermediate_size_mlp=32, attention_chunk_size=8
    ),
    "gpt_bigcode": lambda: transformers.GPTBigCodeConfig(
        vocab_size=99, n_embd=64, n_layer=1, n_head=4, initializer_range=0.3
    ),
    # It computes attention itself, and adds the mask to its scores.
    "bloom": lambda: transformers.BloomConfig(
        vocab_size=99, hidden_size=32, n_layer=1, n_head=2, initializer_range=0.3
    ),
}


def pair_of(make):
    """The same model twice: with attngen, and with eager attention."""
    models = []
    for name in ("attngen", "eager"):
        torch.manual_seed(0)
        models.append(make(attn_implementation=name).eval())
        assert models[-1].config._attn_implementation == name
    return models


def small(name, device):
    make = transformers.AutoModelForCausalLM.from_config
    return pair_of(lambda **options: make(CONFIGS[name](), **options).to(device))


def pretrained(kind, name):
    return pair_of(lambda **options: kind.from_pretrained(name, dtype=torch.float32, **options))


def batch(device, *shown):
    """Token ids and their mask, from one line of 0 and 1 for each sequence."""
    mask = torch.tensor([[int(bit) for bit in line] for line in shown], device=device)
    return dict(input_ids=torch.randint_like(mask, 1, 99) * mask, attention_mask=mask)


def left_padded(device):
    return batch(device, "1" * 21, "0" * 10 + "1" * 11)


def assert_same(ours, eager):
    torch.testing.assert_close(ours, eager, atol=3e-4, rtol=1e-4)


def assert_same_logits(models, **inputs):
    ours, eager = (model(**inputs).logits for model in models)
    mask = inputs.get("attention_mask")
    if mask is not None and mask.shape == ours.shape[:2]:
        assert ours.isfinite().all()
        ours, eager = ours[mask.bool()], eager[mask.bool()]
    assert_same(ours, eager)


def assert_same_generation(models, steps=3, **inputs):
    options = dict(do_sample=False, output_logits=True, return_dict_in_generate=True)
    ours, eager = (
        model.generate(**{"disable_compile": True} | inputs, **options, max_new_tokens=steps).logits
        for model in models
    )
    assert len(ours) == steps
    assert_same(ours, eager)


@pytest.fixture(autouse=True)
def _no_dense_mask(request, monkeypatch):
    if "dense" not in request.node.name:
        monkeypatch.setattr(ModelMask, "dense", lambda self: pytest.fail("a dense mask was built"))


@pytest.fixture(scope="module")
def smollm():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    texts = [np.einsum.__doc__[:160], "The capital of France is"]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    return pretrained(transformers.AutoModelForCausalLM, name), dict(inputs)


@on_cpu_only
def test_smollm2_single_and_left_padded(torch_device, smollm):
    models, inputs = smollm
    assert_same_logits(models, input_ids=inputs["input_ids"][:1])
    assert_same_logits(models, **inputs)


@on_cpu_only
@pytest.mark.parametrize("rows", [1, 2], ids=["single", "left-padded"])
def test_smollm2_static_cache(torch_device, smollm, rows):
    models, inputs = smollm
    inputs = {name: x[:rows] for name, x in inputs.items()}
    assert_same_generation(models, **inputs, cache_implementation="static")


@on_cpu_only
def test_vit(torch_device):
    models = pretrained(transformers.ViTForImageClassification, "google/vit-base-patch16-224")
    assert_same_logits(models, pixel_values=torch.rand(1, 3, 224, 224) * 2 - 1)


@on_cpu_only
def test_t5(torch_device):
    models = pretrained(transformers.T5ForConditionalGeneration, "google-t5/t5-small")
    texts = ["translate English to German: The house by the river is old.", "summarize: It rains."]
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    assert_same_logits(models, **inputs, decoder_input_ids=inputs["input_ids"][:, :5])
    assert_same_generation(models, **inputs)


@on_cpu_only
def test_whisper(torch_device):
    models = pretrained(transformers.WhisperForConditionalGeneration, "openai/whisper-tiny")
    time = np.arange(32_000) / 16_000
    features = transformers.WhisperFeatureExtractor()(
        np.sin(2000 * time**2), sampling_rate=16_000, return_tensors="pt"
    )
    prompt = torch.tensor([[50258, 50259, 50359, 50363, 440, 1859]])
    assert_same_logits(models, input_features=features.input_features, decoder_input_ids=prompt)


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])
def test_windows_softcap_and_sinks(torch_device, name):
    models, inputs = small(name, torch_device), left_padded(torch_device)
    assert_same_logits(models, input_ids=inputs["input_ids"][:1])
    assert_same_logits(models, **inputs)
    assert_same_generation(models, **inputs)


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])
def test_a_static_cache_whose_window_fills(torch_device, name):
    inputs = batch(torch_device, "111111", "001111")
    assert_same_generation(small(name, torch_device), 6, **inputs, cache_implementation="static")


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_beam_search(torch_device, cache):
    models, inputs = small("gemma2", torch_device), batch(torch_device, "1111111", "0011111")
    assert_same_generation(models, 4, **inputs, num_beams=2, cache_implementation=cache)


def test_chunked_attention(torch_device):
    assert_same_generation(small("llama4", torch_device), 7, **left_padded(torch_device))


def test_right_padding_gaps_and_packed_sequences(torch_device):
    models = small("llama", torch_device)
    assert_same_logits(models, **batch(torch_device, "1" * 20, "1" * 9 + "0" * 11, "0" * 20))
    assert_same_logits(models, **batch(torch_device, "1" * 20, "0110" * 5))
    positions = torch.tensor([[*range(7), *range(13)]], device=torch_device)
    assert_same_logits(models, input_ids=positions + 1, position_ids=positions, use_cache=False)


def test_a_mask_for_too_few_sequences_is_refused(torch_device):
    (model, _), inputs = small("llama", torch_device), left_padded(torch_device)
    with pytest.raises(ag.InputError, match="2 rows for a batch of 4"):
        model(inputs["input_ids"].repeat(2, 1), attention_mask=inputs["attention_mask"])


def test_a_prompt_in_two_parts(torch_device):
    (model, eager), ids = small("llama", torch_device), left_padded(torch_device)["input_ids"][:1]
    for cache in (transformers.DynamicCache(), transformers.StaticCache(model.config, 40)):
        name = "cache" if "cache" in model.forward.__annotations__ else "past_key_values"
        parts = [model(part, **{name: cache}).logits for part in ids.split(12, dim=1)]
        assert_same(torch.cat(parts, 1), eager(ids).logits)


def test_a_dense_mask_of_the_callers(torch_device):
    models, ids = small("llama", torch_device), left_padded(torch_device)["input_ids"]
    shown = (torch.rand(2, 1, 21, 21) < 0.5) | torch.eye(21, dtype=torch.bool)
    additive = torch.where(shown, 0, torch.finfo().min).to(torch_device)
    assert_same_logits(models, input_ids=ids, attention_mask=additive)
    ours = models[0](ids, attention_mask=shown.to(torch_device)).logits
    assert_same(ours, models[1](ids, attention_mask=additive).logits)


def test_a_model_that_computes_with_its_mask_gets_a_dense_one(torch_device):
    models, inputs = small("bloom", torch_device), left_padded(torch_device)
    assert_same_logits(models, **inputs)
    assert_same_logits(models, input_ids=inputs["input_ids"][:1])


def test_writes_to_the_dense_mask_reach_the_layers(torch_device):
    q, k, v = qkv(torch_device, 20)
    mask = describe_mask(2, 20, 20, device=torch_device)
    mask[..., :5] = 0
    mask.select(3, 7).fill_(-torch.inf)
    out, _ = transformers.AttentionInterface()["attngen"](None, q, k, v, mask.to(torch_device))
    assert_dense(
        out.transpose(1, 2), q, k, v, None, lambda b, h, i, j: ((j <= i) | (j < 5)) & (j != 7)
    )


def test_a_mask_function_that_no_kernel_can_compute_becomes_dense():
    def waves(b, h, q_idx, kv_idx):
        return torch.tan(q_idx - kv_idx) > 0

    options = dict(batch_size=1, q_length=9, kv_length=9, mask_function=waves)
    assert torch.equal(describe_mask(**options), masking_utils.eager_mask(**options))


def test_padding_at_the_ends_needs_no_mask_array():
    def keywords(*shown):
        padding = batch("cpu", *shown)["attention_mask"].bool()
        return set(describe_mask(len(shown), 4, 4, attention_mask=padding).options)

    plain = {"causal", "from_end"}
    assert keywords("1111", "1111") == plain
    assert keywords("0011", "1110") == plain | {"functions", "tables"}
    assert keywords("1111", "1011") == plain | {"mask"}


def test_a_layer_that_is_given_no_mask(torch_device):
    forward, layer = transformers.AttentionInterface()["attngen"], torch.nn.Module()
    layer.is_causal = True
    for q_len, options, mask_mod in (
        (20, {}, lambda b, h, i, j: j <= i),
        (1, {}, None),
        (20, dict(is_causal=False), None),
        (20, dict(is_causal=False, sliding_window=5), None),
        (20, dict(sliding_window=5), lambda b, h, i, j: (j <= i) & (i - j < 5)),
        (1, dict(sliding_window=5), lambda b, h, i, j: j >= 45),
    ):
        q, k, v = qkv(torch_device, q_len, 50, heads=4, kv_heads=2)
        out, _ = forward(layer, q, k, v, None, **options)
        assert out.is_contiguous()
        assert_dense(out.transpose(1, 2), q, k, v, mask_mod=mask_mod)


def test_cross_attention_that_lacks_is_causal(torch_device):
    def make(**options):
        config = transformers.MllamaTextConfig(**SMALL, **options)
        return modeling_mllama.MllamaTextCrossAttention(config, 0).to(torch_device)

    text, image = (torch.randn(2, length, 32, device=torch_device) for length in (9, 14))
    assert_same(*(layer(text, cross_attention_states=image)[0] for layer in pair_of(make)))


def flattened(device, **options):
    """Three documents, and the batch of one row that holds them."""
    documents = [torch.randint(1, 99, (length,)) for length in (11, 1, 19)]
    inputs = transformers.DataCollatorWithFlattening(**options)(
        [{"input_ids": ids} for ids in documents]
    )
    del inputs["labels"]
    inputs = {name: x.to(device) if torch.is_tensor(x) else x for name, x in inputs.items()}
    return [ids[None].to(device) for ids in documents], inputs


def assert_apart(logits, eager, documents):
    assert_same(logits, torch.cat([eager(ids).logits for ids in documents], 1))


COLLATORS = {
    "positions": {},
    "offsets": dict(return_flash_attn_kwargs=True),
    "seq_idx": dict(return_seq_idx=True),
}


# The last two keep their positions from their attention.
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "llama4", "gpt_bigcode"])
def test_flattened_documents_run_apart_on_the_packed_kernel(torch_device, name, monkeypatch):
    (model, eager), calls, run = small(name, torch_device), [], ops.ATTENTION.run
    monkeypatch.setattr(ops.ATTENTION, "run", lambda given: calls.append(given) or run(given))
    for options in COLLATORS.values():
        documents, inputs = flattened(torch_device, **options)
        for use_cache in (True, False):
            assert_apart(model(**inputs, use_cache=use_cache).logits, eager, documents)
    assert {"cu_seqlens_q" in keywords for keywords in calls} == {True}


@pytest.mark.parametrize(
    ("name", "collator"),
    [
        ("gemma2", "offsets"),
        ("gemma2", "positions"),
        ("llama4", "seq_idx"),
        ("gpt_bigcode", "positions"),
    ],
)
def test_flattened_documents_under_compilation(torch_device, name, collator):
    model, eager = small(name, torch_device)
    documents, inputs = flattened(torch_device, **COLLATORS[collator])
    backend = "inductor" if torch_device == "cuda" else "eager"
    logits = torch.compile(model, fullgraph=True, backend=backend)(**inputs).logits
    assert_apart(logits, eager, documents)


def test_flattened_documents_in_two_rows_with_padding_or_a_dense_mask(torch_device):
    model, eager = small("gemma2", torch_device)
    documents, inputs = flattened(torch_device, return_flash_attn_kwargs=True)
    padded = {name: torch.nn.functional.pad(inputs[name], (0, 3)) for name in list(inputs)[:2]}
    for mask in (None, padded["input_ids"] > 0):
        logits = model(**inputs | padded, attention_mask=mask).logits
        assert_apart(logits[:, :-3], eager, documents)

    rows = {name: inputs[name].repeat(2, 1) for name in padded}
    starts = torch.tensor([0, 11, 12, 31, 42, 43, 62], device=torch_device)
    logits = model(**rows, cu_seq_lens_q=starts, cu_seq_lens_k=starts).logits
    assert_apart(logits.view(1, 62, -1), eager, documents * 2)

    model, eager = small("llama", torch_device)
    causal = torch.ones(1, 1, 31, 31, dtype=torch.bool, device=torch_device).tril()
    assert_apart(model(**inputs, attention_mask=causal).logits, eager, documents)


@pytest.mark.parametrize("collator", COLLATORS)
def test_flattened_documents_in_a_static_cache_are_refused(torch_device, collator):
    model, _ = small("llama", torch_device)
    name = "cache" if "cache" in model.forward.__annotations__ else "past_key_values"
    inputs = flattened(torch_device, **COLLATORS[collator])[1]
    with pytest.raises(ag.UnsupportedError, match="packs several documents"):
        model(**inputs, **{name: transformers.StaticCache(model.config, 40)})


def test_one_row_of_padding_stands_for_every_sequence():
    padding = batch("cpu", "0011")["attention_mask"].bool()
    (spans,) = describe_mask(3, 4, 4, attention_mask=padding).options["tables"]
    assert spans.tolist() == [[2, 4]] * 3


def test_a_sink_for_each_row(torch_device):
    q, k, v = qkv(torch_device, 20)
    sinks = torch.randn(2, 2, 20, 1, device=torch_device) + 3
    out, _ = transformers.AttentionInterface()["attngen"](
        None, q, k, v, None, is_causal=False, sinks=sinks
    )
    assert_same(out.transpose(1, 2), torch.cat([q @ k.mT / 4, sinks], -1).softmax(-1)[..., :-1] @ v)


def test_indices_of_an_unknown_kind_are_refused(torch_device):
    (model, _), inputs = small("llama", torch_device), left_padded(torch_device)
    with pytest.raises(ag.UnsupportedError, match="picks its keys by `indices`"):
        model(**inputs, indices=inputs["input_ids"])


def test_a_model_compiles_whole(torch_device):
    (model, eager), inputs = small("gemma2", torch_device), left_padded(torch_device)
    backend = "inductor" if torch_device == "cuda" else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    assert_same_logits((compiled, eager), **inputs, use_cache=False)


def test_decoding_compiles_whole_and_once(torch_device):
    models = small("llama", torch_device)
    # On CUDA this is what `generate` does by default: Inductor, with CUDA graphs.
    config = transformers.CompileConfig(fullgraph=True)
    if torch_device == "cpu":
        config.backend, config.mode, config._compile_all_devices = "aot_eager", None, True
    options = dict(cache_implementation="static", **left_padded(torch_device))
    torch._dynamo.utils.counters.clear()
    ours, eager = (
        model.generate(
            **options, **how, max_new_tokens=6, output_logits=True, return_dict_in_generate=True
        ).logits
        for model, how in zip(
            models, (dict(compile_config=config), dict(disable_compile=True)), strict=True
        )
    )
    assert_same(ours, eager)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


@on_cuda_only
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
def test_sixteen_bits_are_as_close_to_float32_as_eager_attention_is(torch_device, name):
    models = small(name, torch_device)
    inputs = batch(torch_device, "1" * 700, "0" * 333 + "1" * 367)
    shown = inputs["attention_mask"].bool()
    wanted = models[1](**inputs).logits[shown]
    ours, eager = ((model.half()(**inputs).logits[shown] - wanted).norm() for model in models)
    assert ours < 1.25 * eager
