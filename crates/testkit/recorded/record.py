"""Records what `transformers` and llama.cpp's converter make of small random models.

    python record.py LLAMA_CPP_SOURCE [NAME...]

It needs `torch` and `transformers`. For each model it writes NAME.json: the folder's JSON files, the
names and shapes of its tensors, and the expected results. The weights follow from the tensors' names, here
and in `src/recorded.rs`. NAME.gguf is the converter's file, for models that it can express.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors import safe_open
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

Json = dict[str, Any]
HERE = Path(__file__).parent
# Longer than two pages of the cache and than every window. Logits are kept after every tenth token.
TOKENS = [(index * index * 7 + index * 3 + 5) % 47 for index in range(150)]
STRIDE = 10

BASE = {
    "vocab_size": 48, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512,
    "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0,
}  # fmt: skip
RMS = BASE | {"rms_norm_eps": 1e-3, "rope_theta": 500.0}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
QWEN35 = BASE | {
    "num_hidden_layers": 4, "rms_norm_eps": 1e-3, "head_dim": 16, "full_attention_interval": 2,
    "layer_types": ["linear_attention", "full_attention"] * 2, "mtp_num_hidden_layers": 1,
    "linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 8,
    "linear_value_head_dim": 8, "linear_conv_kernel_dim": 4,
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1], "mrope_interleaved": True,
    },
}  # fmt: skip
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 32}
SIGLIP = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
BERT = BASE | {
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "layer_norm_eps": 1e-3,
    "hidden_act": "gelu",
}
BERT |= {"max_position_embeddings": 72, "type_vocab_size": 2}
ONE_LABEL = {"id2label": {"0": "LABEL_0"}}

# The name, the class, the model type, whether the converter can express it, and the settings.
MODELS: list[tuple[str, str, str, bool, Json]] = [
    ("mistral", "MistralForCausalLM", "mistral", False, RMS | {"sliding_window": 20}),
    ("qwen2", "Qwen2ForCausalLM", "qwen2", True, RMS | {
        "sliding_window": 20, "use_sliding_window": False, "max_window_layers": 0,
        "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
    }),
    ("qwen2-window", "Qwen2ForCausalLM", "qwen2", False, RMS | {
        "num_hidden_layers": 4, "sliding_window": 70, "use_sliding_window": True, "max_window_layers": 2,
    }),
    ("qwen3", "Qwen3ForCausalLM", "qwen3", True, RMS | {"head_dim": 16, "tie_word_embeddings": True}),
    ("qwen3-moe", "Qwen3MoeForCausalLM", "qwen3_moe", True, RMS | EXPERTS | {"head_dim": 16, "norm_topk_prob": True}),
    ("qwen3-moe-mixed", "Qwen3MoeForCausalLM", "qwen3_moe", False, RMS | EXPERTS | {
        "num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3], "attention_bias": True,
    }),
    ("qwen3.5", "Qwen3_5ForConditionalGeneration", "qwen3_5", True, {
        "text_config": QWEN35 | {"model_type": "qwen3_5_text", "tie_word_embeddings": True},
        "vision_config": QWEN_VISION, "tie_word_embeddings": True,
    }),
    ("qwen3.5-moe", "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", True, {
        "text_config": QWEN35 | EXPERTS | {
            "model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 16, "num_hidden_layers": 2,
            "layer_types": ["linear_attention", "full_attention"],
        },
        "vision_config": QWEN_VISION,
    }),
    ("smollm3", "SmolLM3ForCausalLM", "smollm3", True, RMS | {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0]}),
    ("gemma3", "Gemma3ForCausalLM", "gemma3_text", True, RMS | {
        "num_hidden_layers": 6, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8,
        "query_pre_attn_scalar": 8, "sliding_window": 20, "rope_local_base_freq": 10000.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    }),
    ("gemma3-vision", "Gemma3ForConditionalGeneration", "gemma3", False, {
        "text_config": BASE | {
            "model_type": "gemma3_text", "query_pre_attn_scalar": 168, "sliding_window": 70,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 900.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            },
        },
        "vision_config": SIGLIP,
    }),
    ("lfm2", "Lfm2ForCausalLM", "lfm2", True, BASE | {
        "num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "norm_eps": 1e-3,
        "conv_L_cache": 3, "block_ff_dim": 50, "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 8, "rope_theta": 500.0,
    }),
    ("ernie4.5", "Ernie4_5ForCausalLM", "ernie4_5", True, BASE | {"head_dim": 16, "use_bias": True}),
    ("bert-mean", "BertModel", "bert", True, BERT),
    ("bert-first", "BertModel", "bert", False, BERT | {"hidden_size": 40}),
    ("bert-rerank", "BertForSequenceClassification", "bert", False, BERT | ONE_LABEL | {
        "sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity",
    }),
    ("roberta-rerank", "XLMRobertaForSequenceClassification", "xlm-roberta", False, BERT | ONE_LABEL | {
        "type_vocab_size": 1, "pad_token_id": 1,
    }),
]  # fmt: skip

QUERY = "where do finches nest?"
TEXTS = ["a", "Redpolls nest in birch woods.", "Seeds, seeds and more seeds!", "finches " * 12]


def weights(name: str, shape: list[int]) -> np.ndarray:
    """Multiples of 1/32 from SplitMix64, seeded with the FNV-1a hash of the name. F16 holds them exactly."""
    seed = 0xCBF29CE484222325
    for byte in name.encode():
        seed = ((seed ^ byte) * 0x100000001B3) % 2**64
    z = np.uint64(seed) + np.arange(1, np.prod(shape) + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    steps = ((z ^ (z >> np.uint64(31))) % np.uint64(21)).astype(np.float32) - 10
    centre = 1 if name.lower().endswith("norm.weight") else -2 if name.endswith("A_log") else 0
    return (centre + steps / 32).reshape(shape)


def tensor_shapes(model_class: Any, folder: Path) -> dict[str, list[int]]:
    """The tensors that `transformers` saves, with only one of those that see images."""
    with tempfile.TemporaryDirectory() as saved:
        model_class(transformers.AutoConfig.from_pretrained(folder)).save_pretrained(saved)
        with safe_open(f"{saved}/model.safetensors", "np") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in sorted(file.keys())}
    seeing = [name for name in shapes if "vis" in name or "projector" in name]
    shapes = {name: shape for name, shape in shapes.items() if name not in seeing[1:]}
    if "Qwen3_5" in model_class.__name__:
        shapes = as_qwen35_is_published(shapes)
    return shapes


def as_qwen35_is_published(shapes: dict[str, list[int]]) -> dict[str, list[int]]:
    """Adds the layer that guesses further tokens, and stacks the experts."""
    stacked = {name: shape for name, shape in shapes.items() if ".experts." not in name}
    count, hidden = EXPERTS["num_experts"], EXPERTS["moe_intermediate_size"]
    for prefix in {name.split(".experts.")[0] for name in shapes if ".experts." in name}:
        stacked[f"{prefix}.experts.gate_up_proj"] = [count, 2 * hidden, 32]
        stacked[f"{prefix}.experts.down_proj"] = [count, 32, hidden]
    guessing = {
        "mtp.layers.0." + name.split(".layers.1.")[1]: shape
        for name, shape in stacked.items()
        if ".layers.1." in name
    }
    norms = {f"mtp.{name}.weight": [32] for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    return dict(sorted((stacked | guessing | norms | {"mtp.fc.weight": [32, 64]}).items()))


def word_pieces() -> Tokenizer:
    pieces = [
        "[PAD]",
        "[unused]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        *"abcdfhimnorstw.,",
        *("##" + c for c in "abcdehilnoprstw"),
    ]
    tokenizer = Tokenizer(
        models.WordPiece({piece: index for index, piece in enumerate(pieces)}, unk_token="[UNK]")
    )
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 4), ("[CLS]", 3))
    tokenizer.add_special_tokens(["[PAD]", "[UNK]", "[CLS]", "[SEP]"])
    return tokenizer


def encoder_files(name: str) -> Json:
    files = {"tokenizer.json": json.loads(word_pieces().to_str())}
    if "rerank" in name:
        return files
    is_mean = name == "bert-mean"
    steps = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")][
        : 3 if is_mean else 2
    ]
    return files | {
        "modules.json": [
            {"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in steps
        ],
        "1_Pooling/config.json": {"pooling_mode_mean_tokens": is_mean, "pooling_mode_cls_token": not is_mean},
        "sentence_bert_config.json": {"max_seq_length": 64, "do_lower_case": False},
    }


def encoder_results(name: str, model: Any) -> Json:
    """One row for each text. The last is cut to the context where it does not fit."""
    tokenizer = word_pieces()
    tokenizer.enable_truncation({"bert-rerank": 72, "roberta-rerank": 70}.get(name, 64))
    rows = []
    for text in TEXTS:
        encoded = tokenizer.encode(QUERY, text) if "rerank" in name else tokenizer.encode(text)
        types = torch.tensor([encoded.type_ids]) * (model.config.type_vocab_size > 1)
        output = model(torch.tensor([encoded.ids]), token_type_ids=types)
        if "rerank" in name:
            rows.append(output.logits[0] if name == "bert-rerank" else output.logits[0].sigmoid())
        elif name == "bert-mean":
            rows.append(torch.nn.functional.normalize(output.last_hidden_state[0].mean(0), dim=0))
        else:
            rows.append(output.last_hidden_state[0, 0])
    return {"query": QUERY, "texts": TEXTS, "results": rounded(torch.stack(rows))}


def rounded(rows: torch.Tensor) -> list[list[float]]:
    return [[round(value, 6) for value in row] for row in rows.tolist()]


def convert(class_name: str, folder: Path, output: Path) -> None:
    """Runs llama.cpp's converter. It knows only published vocabularies, so decoders get none."""
    import conversion
    import gguf

    converter = conversion.get_model_class(class_name)(
        folder, gguf.LlamaFileType.MOSTLY_F16, output, model_name=output.stem
    )
    converter.get_vocab_base_pre = lambda _: "bert-bge"
    if "Bert" not in class_name:
        converter.set_vocab = lambda: converter.gguf_writer.add_tokenizer_model("none")
        (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [0] * 48}, "added_tokens": []}))
    converter.write()


def record(name: str, class_name: str, model_type: str, converts: bool, settings: Json, folder: Path) -> None:
    is_encoder = "bert" in name
    files = {"config.json": {"architectures": [class_name], "model_type": model_type} | settings}
    files |= encoder_files(name) if is_encoder else {}
    for path, content in files.items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(json.dumps(content))
    model_class = getattr(transformers, class_name)
    shapes = tensor_shapes(model_class, folder)
    save_file(
        {name: weights(name, shape) for name, shape in shapes.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )

    model, report = model_class.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert all("vis" in key or "projector" in key for key in report["missing_keys"]), report
    with torch.no_grad():
        if is_encoder:
            results = encoder_results(name, model)
        else:
            logits = model(torch.tensor([TOKENS])).logits[0, STRIDE - 1 :: STRIDE]
            results = {"tokens": TOKENS, "results": rounded(logits)}
    content = {"transformers": transformers.__version__, "files": files, "tensors": shapes} | results
    lines = (
        f"{json.dumps(key)}:{json.dumps(value, separators=(',', ':'))}" for key, value in content.items()
    )
    (HERE / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    if converts:
        convert(class_name, folder, HERE / f"{name}.gguf")


def main(llama_cpp: str, *names: str) -> None:
    sys.path[:0] = [llama_cpp, f"{llama_cpp}/gguf-py"]
    for model in MODELS:
        if not names or model[0] in names:
            with tempfile.TemporaryDirectory() as folder:
                record(*model, Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
