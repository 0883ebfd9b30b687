"""Scrub small random models of many architectures, and judge what each branch reads.

    python benchmarks/architectures.py [MODEL_TYPE ...]

The judge knows nothing of tcrjax's sites. It sets every weight matrix in a model's blocks to zero:
a layer whose input then still depends on the tokens reads the residual stream. See docs/models.md.
"""

import collections
import contextlib
import copy
import sys
import tempfile

import numpy as np
import torch
import transformers

import tcrjax as tcr

WIDTH, VOCABULARY, LENGTH, MOST_LEFT = 32, 96, 12, 1e-3
HEADS = {
    "AutoModelForCausalLM": """
        apertus arcee bamba biogpt bitnet bloom codegen cohere cohere2 ctrl dbrx deepseek_v2
        deepseek_v3 diffllama ernie4_5 ernie4_5_moe exaone4 falcon falcon_h1 falcon_mamba flex_olmo
        gemma gemma2 gemma3_text glm glm4 glm4_moe gpt2 gpt_bigcode gpt_neo gpt_neox gpt_oss gptj
        granite granitemoe helium jamba jetmoe lfm2 llama llama4_text mamba mamba2 minimax ministral
        mistral mixtral mpt nemotron olmo olmo2 olmo3 olmoe openai-gpt opt persimmon phi phi3 phimoe
        qwen2 qwen2_moe qwen3 qwen3_moe qwen3_next recurrent_gemma rwkv seed_oss smollm3 stablelm
        starcoder2 xglm xlnet""",
    "AutoModelForMaskedLM": """
        albert bert big_bird convbert deberta deberta-v2 distilbert electra ernie esm fnet funnel
        longformer megatron-bert mobilebert modernbert mpnet rembert roberta roberta-prelayernorm
        roformer squeezebert xlm xlm-roberta""",
    "AutoModelForSeq2SeqLM": """
        bart blenderbot m2m_100 marian mbart mt5 pegasus switch_transformers t5""",
    "AutoModelForImageTextToText": "gemma3 llava mistral3 paligemma",
    "AutoModel": "camembert clip_text_model data2vec-text nomic_bert",
}
KINDS = {name: head for head, names in HEADS.items() for name in names.split()}
# Each size, under all the names that configurations give it.
SIZES = {
    WIDTH: """hidden_size d_model n_embd dim emb_dim embedding_size attention_hidden_size lru_width
        word_embed_proj_dim projection_size""",
    48: """intermediate_size ffn_dim d_ff n_inner d_inner dff hidden_dim encoder_ffn_dim
        decoder_ffn_dim intermediate_size_mlp""",
    16: """moe_intermediate_size shared_expert_intermediate_size kv_lora_rank q_lora_rank
        input_embedding_size output_embedding_size image_size mamba_d_head""",
    8: """head_dim d_kv d_head kv_channels qk_rope_head_dim qk_nope_head_dim v_head_dim patch_size
        linear_key_head_dim linear_value_head_dim state_size mamba_d_state mamba_chunk_size""",
    4: """num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads
        decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts
        rotary_dim linear_num_key_heads linear_num_value_heads mamba_n_heads""",
    2: """num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers
        num_decoder_layers num_experts_per_tok moe_k""",
    1: "n_group topk_group n_groups first_k_dense_replace bos_token_id eos_token_id",
    0: "pad_token_id decoder_start_token_id",
    VOCABULARY: "vocab_size decoder_vocab_size",
}
RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}
CHANGES = {
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": WIDTH, "hidden_size": WIDTH, "moe_num_experts": 4},
    },
    "deberta": RELATIVE,
    "deberta-v2": RELATIVE | {"share_att_key": True, "position_buckets": 8},
    "electra": {"embedding_size": 16},
    "falcon_h1": {"mamba_d_ssm": 64},
    "funnel": {"block_sizes": [1, 1]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "longformer": {"attention_window": 8},
    "mamba2": {"num_heads": 8, "chunk_size": 8},
    "mobilebert": {"embedding_size": 16, "intra_bottleneck_size": 16},
    "opt": {"word_embed_proj_dim": 16, "do_layer_norm_before": False},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "t5": {"decoder_start_token_id": 0},
}


def small(default):
    """The settings that make a configuration small."""
    known = {*default.to_dict(), *default.attribute_map}
    sizes = {name: size for size, names in SIZES.items() for name in names.split() if name in known}
    sizes = {default.attribute_map.get(name, name): size for name, size in sizes.items()}
    for name in ("text_config", "vision_config"):
        if part := getattr(default, name, None):
            sizes[name] = small(part) | {"model_type": part.model_type}
    return sizes


def build(name, head=None, **changes):
    torch.manual_seed(0)
    kind = transformers.CONFIG_MAPPING[name]
    config = kind(**small(kind()) | CHANGES.get(name, {}) | changes)
    model = getattr(transformers, head or KINDS[name]).from_config(config)
    for parameter in model.parameters():  # so that biases and gains matter
        parameter.data += parameter.requires_grad * 0.1 * torch.randn_like(parameter)
    return model.eval()


def batches_of(model, seed=0, count=3, size=16):
    """Padded batches. A token's class is its id modulo 3, and a decoder's texts are shorter."""
    random, found = np.random.default_rng(seed), []
    two_sided = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    for _ in range(count):
        inputs, labels = {}, {}
        for side, length in [("", LENGTH), ("decoder_", LENGTH - 3)][: 1 + two_sided]:
            ids = random.integers(3, VOCABULARY, (size, length))
            mask = np.arange(length) < length - np.arange(size)[:, None] % 5
            inputs[f"{side}input_ids"] = torch.tensor(ids * mask)
            inputs[f"{side}attention_mask"] = torch.tensor(mask).long()
            labels[f"{side}class"] = ids % 3
        found.append((inputs, labels))
    return found


def matrices(module):
    own = module.parameters(recurse=False)
    return [weight for weight in own if sum(size > 1 for size in weight.shape) > 1]


@torch.no_grad()
def inputs_of(model, paths, batches):
    """For each module, its first float argument in each call. "" stands for the last state."""
    seen = collections.defaultdict(list)

    def keep(path, args, kwargs):
        tensors = (own for own in (*args, *kwargs.values()) if torch.is_tensor(own))
        seen[path] += [own.clone() for own in tensors if own.is_floating_point()][:1]

    with contextlib.ExitStack() as stack:
        for path in filter(None, paths):
            hook = model.get_submodule(path).register_forward_hook(
                lambda _, args, kwargs, __, path=path: keep(path, args, kwargs), with_kwargs=True
            )
            stack.enter_context(hook)
        for inputs, _ in batches:
            output = model(**inputs)
            if not hasattr(output, "logits"):
                keep("", [getattr(output, "last_hidden_state", output)], {})
    return seen


def stream_readers(model):
    """The layers in blocks that still see the tokens when no block has any weights."""
    model = copy.deepcopy(model)
    lists = [path for path, own in model.named_modules() if isinstance(own, torch.nn.ModuleList)]
    inside = tuple(f"{path}." for path in lists)
    paths = [p for p, own in model.named_modules() if p.startswith(inside) and matrices(own)]
    for path in paths:
        for weight in matrices(model.get_submodule(path)):
            weight.data = torch.zeros_like(weight)
    one, other = (inputs_of(model, paths, batches_of(model, seed, 1)) for seed in (1, 2))

    def reads(path):
        sizes = {size for own in matrices(model.get_submodule(path)) for size in own.shape}
        pairs = zip(one[path], other[path], strict=False)
        fitting = [(a, b) for a, b in pairs if sizes & set(a.shape[1:])]  # it could multiply them
        return any(a.shape != b.shape or not a.allclose(b, atol=1e-5) for a, b in fitting)

    return list(filter(reads, one))


def leaks(model, paths, batches):
    """The R² of least squares at each module that gets every token."""
    found = {}
    for path, calls in inputs_of(model, paths, batches).items():
        for side in ("", "decoder_")[: len(batches[0][1])]:
            mask = torch.cat([inputs[f"{side}attention_mask"] for inputs, _ in batches]).bool()
            size, length = batches[0][0][f"{side}attention_mask"].shape
            rows = [own for call in calls if (own := by_token(call, size, length)) is not None]
            if len(rows) == len(batches):
                classes = np.concatenate([labels[f"{side}class"] for _, labels in batches])
                found[path] = r_squared(torch.cat(rows)[mask], classes[mask])
    return found


def by_token(values, size, length):
    if values.shape[:-1] in ((size, length), (size * length,)):
        return values.reshape(size, length, -1)
    if values.shape[:-1] == (length, size):
        return values.transpose(0, 1)
    is_convolved = values.ndim == 3 and values.shape[::2] == (size, length)
    return values.transpose(1, 2) if is_convolved else None


def r_squared(rows, classes):
    x, y = np.asarray(rows, float), np.eye(classes.max() + 1)[classes]
    x, y = x - x.mean(0), y - y.mean(0)
    return ((x @ np.linalg.lstsq(x, y, rcond=1e-5)[0]) ** 2).sum() / (y**2).sum()


@torch.no_grad()
def fold_gap(model, scrubber):
    """How far the folded, saved and reloaded model is from the hooked one, on other texts."""
    with tempfile.TemporaryDirectory() as folder:
        scrubber.fold(model).save_pretrained(folder)
        loaded = type(model).from_pretrained(folder)
    ((inputs, _),) = batches_of(model, seed=3, count=1)
    with scrubber.applied(model):
        hooked = model(**inputs)[0]
    return float((loaded(**inputs)[0] - hooked).abs().max() / hooked.abs().max())


def judge(name):
    """The verdict, and the figures or the cause behind it."""
    model = build(name)
    batches, paths = batches_of(model), stream_readers(model)
    try:
        scrubber = tcr.models.scrub(model, batches)
    except ValueError as error:
        return "refused", str(error)
    before = leaks(model, paths, batches)
    with scrubber.applied(model):
        after = leaks(model, paths, batches)
    worst = max(after, key=after.get)
    text = f"{len(after.keys() - {''})} of {len(paths)} readers"
    text += " and the output" if "" in after else ""
    text += f", R² from {max(before.values()):.2f} to {after[worst]:.0e}"
    if after[worst] > MOST_LEFT:
        return "WRONG", f"{text} at {worst}"
    try:
        gap = fold_gap(model, scrubber)
    except ValueError as error:
        return "guarded", f"{text}. {error}"
    return "guarded and folded" if gap < 1e-3 else "WRONG", f"{text}, fold off by {gap:.0e}"


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"transformers {transformers.__version__}, PyTorch {torch.__version__}")
    verdicts = collections.defaultdict(list)
    for name in sys.argv[1:] or KINDS:
        verdict, reason = judge(name)
        verdicts[verdict].append(name)
        print(f"{name}: {verdict}: {reason}", flush=True)
    for verdict, names in verdicts.items():
        print(f"| {verdict} | {len(names)} | {', '.join(sorted(names))} |")
    sys.exit("WRONG" in verdicts)
