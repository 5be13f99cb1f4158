"""A Hugging Face `config.json`, as the keys of a model of the `llm` workload."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import real_number, whole_number
from fabriclab.core.units import shown
from fabriclab.orchestrator.files.text import read_text

_MAX_BYTES = 4 * 2**20
_MAX_NUMBER = 2**24
_CONFIG = "config.json"
# Our keys, each with its names in the families of models. The first that a file has counts.
_NAMES = {
    "layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "hidden": ("hidden_size", "n_embd", "n_embed", "d_model"),
    "heads": ("num_attention_heads", "n_head", "n_heads"),
    "kv_heads": ("num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num"),
    "head_size": ("qk_nope_head_dim", "head_dim", "kv_channels"),
    "value_size": ("v_head_dim",),
    "ffn": ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"),
    "vocab": ("vocab_size", "padded_vocab_size"),
    "experts": ("num_local_experts", "n_routed_experts", "num_experts"),
    "top_k": ("num_experts_per_tok",),
    "expert_ffn": ("moe_intermediate_size",),
    "shared_ffn": ("shared_expert_intermediate_size",),
    "dense_layers": ("first_k_dense_replace",),
    "q_rank": ("q_lora_rank",),
    "kv_rank": ("kv_lora_rank",),
    "rope_size": ("qk_rope_head_dim",),
}
_REQUIRED = ("layers", "hidden", "heads", "vocab")
_OF_EXPERTS = ("top_k", "expert_ffn", "shared_ffn", "dense_layers")
# Keys that give a model layers of another kind, unless they have these values.
_ONLY_AS = {
    "is_encoder_decoder": False,
    "moe_layer_freq": 1,
    "decoder_sparse_step": 1,
    "interleave_moe_layer_step": 1,
    "mlp_only_layers": [],
    "attn_layer_period": 1,
    "full_attention_interval": 1,
    "hybrid_override_pattern": None,
    "linear_attn_config": None,
    "ffn_config": None,
}
_ACTIVATIONS = ("hidden_act", "hidden_activation", "activation_function", "activation")
_GATED_ACTIVATIONS = ("silu", "swish", "swiglu", "geglu")
# The values of `model_type` whose layers are known to be ours. Other families use the same keys for other
# layers, or keep their experts under keys of their own, and would come out at a wrong size.
_GATED_FAMILIES = """
    chatglm cohere cohere2 deepseek deepseek_v2 deepseek_v3 deepseek_v32 ernie4_5 exaone exaone4 gemma gemma2
    gemma3 glm glm4 glm4_moe gpt_oss granite granitemoe internlm2 internlm3 kimi_k2 llama llama4 minicpm3
    minimax_m2 ministral ministral3 mistral mixtral olmo olmo2 olmo3 olmoe phi3 phimoe qwen2 qwen2_5_vl
    qwen2_moe qwen2_vl qwen3 qwen3_moe qwen3_vl qwen3_vl_moe seed_oss smollm3 stablelm
""".split()  # noqa: SIM905 - A list would take a line for each.
_UNGATED_FAMILIES = """
    bloom codegen falcon gpt2 gpt_bigcode gpt_neox gptj mpt nemotron opt persimmon phi starcoder2
""".split()  # noqa: SIM905
# These tie their embeddings unless the file says otherwise.
_TIED_FAMILIES = """
    bloom cohere cohere2 ernie4_5 falcon gemma gemma2 gemma3 gpt2 gpt_bigcode mpt opt smollm3 starcoder2
""".split()  # noqa: SIM905
# A file may leave out what has its family's default, and the published ones of these families do.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma": {"head_dim": 256},
    "gemma2": {"head_dim": 256},
    "gemma3": {"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 262_208},
    "falcon": {"multi_query": True},
    "gpt_bigcode": {"multi_query": True},
}


def names_a_config(model: object) -> bool:
    """Whether the parameter `model` is a path. No bundled model has a name like one."""
    if isinstance(model, os.PathLike):
        return True
    return isinstance(model, str) and (model.strip().lower().endswith(".json") or "/" in model)


def read_model_config(path: Path) -> dict[str, Any]:
    """The path may also be that of the model's folder."""
    if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises for a name that is too long.
        path /= _CONFIG
    elif not os.path.exists(path) and path.suffix.lower() != ".json":  # noqa: PTH110 - As above.
        # People give a model's name on the Hugging Face Hub, which has a slash too.
        raise ConfigError(
            f"{path}: no such folder, and nothing is downloaded; give the path of its {_CONFIG}"
        )
    text = read_text(path, _MAX_BYTES)
    try:
        config = json.loads(text)
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"{path}:{error.lineno}: is not JSON: {error.msg}; use the model's {_CONFIG}"
        ) from None
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        raise ConfigError(f"{path}:1: expected keys and values; use the model's {_CONFIG}")
    # A model that also sees pictures keeps its language model apart.
    if isinstance(config.get("text_config"), dict):
        config |= config["text_config"]
    return _Config(path, text, config).as_model()


class _Config:
    def __init__(self, path: Path, text: str, keys: dict[str, Any]) -> None:
        self._path = path
        self._text = text
        self._family = str(keys.get("model_type") or "").lower().removesuffix("_text")
        given = {key: value for key, value in keys.items() if value is not None}
        self._keys = _DEFAULTS.get(self._family, {}) | given

    def _error(self, key: str, problem: object) -> ConfigError:
        found = re.search(f'"{key}"', self._text)
        line = self._text.count("\n", 0, found.start()) + 1 if found else 1
        return ConfigError(f"{self._path}:{line}: {key}: {problem}")

    def _number(self, key: str) -> int:
        try:
            return whole_number(self._keys[key], 0, _MAX_NUMBER)
        except ConfigError as error:
            raise self._error(key, error) from None

    def as_model(self) -> dict[str, Any]:
        keys = self._keys
        for key, usual in _ONLY_AS.items():
            if keys.get(key, usual) != usual and not self._is_plain_mpt(key):
                raise self._error(key, "such layers are not modelled; give the nearest shape as a mapping")
        model: dict[str, Any] = {}
        for ours, names in _NAMES.items():
            if given := [name for name in names if name in keys]:
                model[ours] = self._number(given[0])
            elif ours in _REQUIRED or (ours == "ffn" and self._family in _GATED_FAMILIES):
                raise self._error(names[0], f"is missing; use the {_CONFIG} of a language model")
        if "ffn" not in model:
            model["ffn"] = self._usual_ffn(model["hidden"])
        if kv_heads := self._kv_heads_of_own_keys():
            model["kv_heads"] = kv_heads
        if self._family == "llama4":
            # Each layer has one shared expert, which no key tells of.
            model["shared_ffn"] = model["ffn"]
        if "n_shared_experts" in keys:
            model["shared_ffn"] = self._number("n_shared_experts") * model.get("expert_ffn", model["ffn"])
        if not model.get("experts"):
            model = {key: value for key, value in model.items() if key not in _OF_EXPERTS}
        model["gated"] = self._is_gated()
        model["tied"] = keys.get("tie_word_embeddings", self._family in _TIED_FAMILIES)
        self._require_known_family(model)
        name = self._path.resolve().parent.name if self._path.name == _CONFIG else self._path.stem
        return {"name": name, **model}

    def _kv_heads_of_own_keys(self) -> object:
        """Falcon, StarCoder and MPT have their own ways to say that heads share their keys and values."""
        keys = self._keys
        if keys.get("multi_query") and not keys.get("new_decoder_architecture"):
            return 1
        attention = keys.get("attn_config")
        if not isinstance(attention, dict):
            return None
        return 1 if attention.get("attn_type") == "multiquery_attention" else attention.get("kv_n_heads")

    def _is_gated(self) -> bool:
        if self._family in (*_GATED_FAMILIES, *_UNGATED_FAMILIES):
            return self._family in _GATED_FAMILIES
        return any(str(self._keys.get(key)).lower() in _GATED_ACTIVATIONS for key in _ACTIVATIONS)

    def _require_known_family(self, model: dict[str, Any]) -> None:
        """A file that names no family was written by hand, and means what its keys say."""
        if self._family in ("", *_GATED_FAMILIES, *_UNGATED_FAMILIES):
            return
        mapping = ", ".join(f"{key}: {json.dumps(value):.20}" for key, value in model.items())
        raise self._error(
            "model_type",
            f"the layers of {shown(self._keys['model_type'])} are not known; "
            f"if they are a plain decoder's, check and give the mapping {{{mapping}}}",
        )

    def _is_plain_mpt(self, key: str) -> bool:
        """MPT has this key for its ordinary feed-forward network too."""
        value = self._keys[key]
        return key == "ffn_config" and isinstance(value, dict) and value.get("ffn_type") == "mptmlp"

    def _usual_ffn(self, hidden: int) -> int:
        """Families that give no width have four times the hidden size, or a ratio of their own."""
        try:
            return round(hidden * real_number(self._keys.get("expansion_ratio", 4), 0, 1024))
        except ConfigError as error:
            raise self._error("expansion_ratio", error) from None
