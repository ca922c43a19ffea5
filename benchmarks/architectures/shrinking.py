"""An architecture's own default config, made small without losing what sets it apart."""

from __future__ import annotations

import re
from typing import Any

import transformers

WIDTH, HEADS, POSITIONS, WINDOW, IMAGE_SIDE, LABELS = 64, 4, 80, 16, 64, 12

# By the name of a setting: what one number becomes. Windows stay shorter than the longest input, so that they show.
_NUMBERS = {
    r"hidden_size|d_model|dim|emb_dim|n_embd|(pooler|prediction_head)_(hidden_|output_)?size": WIDTH,
    r"(\w+_)?(embedding|emb|embed|projection)_(size|dim|rank)": WIDTH,
    r"(moe_)?intermediate_size|hidden_dim|d_inner|feed_forward_size": 96,
    r"num_hidden_layers|n_layers?": 2,
    r"num_attention_heads|n_heads?|num_key_value_heads": HEADS,
    r"head_dim|d_head|attention_head_size": WIDTH // HEADS,
    r"max_position_embeddings": POSITIONS,
    r"sliding_window": 20,  # to each side, so that left padding in a short check still sees a token
    r"local_attention|attention_window": 40,
    r"num_local_experts": 4,
    r"num_experts_per_tok": 2,
    r"image_size|input_size|pretrain_image_size": IMAGE_SIDE,
    r"window_size": 4,
}
# And what each number of a list with one for each stage becomes.
_STAGES = {
    r"depths?|block_sizes|num_block_repeats|stage_num_blocks|n_attn_blocks|stage_numb_of_layers": lambda stage, old: 1,
    r"hidden_sizes|embed_dims?": lambda stage, old: 32 * (stage // 2 + 1),
    r"num_heads|num_attention_heads": lambda stage, old: 2,
    r"image_size": lambda stage, old: IMAGE_SIDE,
}

_SWIN = {"embed_dim": 32, "depths": [2, 1], "num_heads": [2, 4]}  # the second block shifts its windows
_DEBERTA = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_biased_input": False}
# Sizes that must suit each other, and settings that published checkpoints have and the default config lacks.
OVERRIDES: dict[str, dict[str, Any]] = {
    "big_bird": {"block_size": 4, "num_random_blocks": 1},
    "deberta": _DEBERTA,
    "deberta-v2": _DEBERTA | {"position_buckets": WINDOW, "share_att_key": True, "norm_rel_ebd": "layer_norm"},
    "donut-swin": _SWIN,
    "swin": _SWIN,
    "swinv2": _SWIN | {"pretrained_window_sizes": [0, 0]},
    "swin2sr": _SWIN | {"depths": [2], "num_heads": [2]},
    "beit": {"use_relative_position_bias": True},
    "data2vec-vision": {"use_shared_relative_position_bias": True},
    "bit": {"num_groups": 4},
    "canine": {"num_hash_buckets": 256, "local_transformer_stride": WINDOW},
    "cvt": {"depth": [1, 2, 3], "drop_path_rate": [0.0] * 3},
    "depth_pro": {
        "patch_size": 32,
        "intermediate_hook_ids": [0],
        "intermediate_feature_dims": [32],
        "scaled_images_ratios": [0.5, 1],
        "scaled_images_overlap_ratios": [0.0, 0.5],
        "scaled_images_feature_dims": [32, 32],
        "merge_padding_value": 0,
    },
    "efficientnet": {"width_coefficient": 0.25, "depth_coefficient": 1.0, "hidden_dim": 320},
    "esm": {"position_embedding_type": "rotary", "token_dropout": True},
    "focalnet": {"embed_dim": 32, "hidden_sizes": [64, 128, 256, 256]},
    "hgnet_v2": {
        "stage_in_channels": [48, 32, 32, 64],
        "stage_mid_channels": [32] * 4,
        "stage_out_channels": [32, 32, 64, 64],
    },
    "hiera": {"embed_dim": 16, "num_heads": [1, 2, 4, 8]},
    "layoutlmv3": {"coordinate_size": 12, "shape_size": 8},
    "levit": {"hidden_sizes": [32, 48, 64]},
    "lilt": {"hidden_size": 96},
    "luke": {"entity_vocab_size": 8},
    "markuplm": {"max_depth": 2},
    "mobilebert": {"intra_bottleneck_size": 32, "embedding_size": 32, "num_feedforward_networks": 2},
    "mobilenet_v1": {"depth_multiplier": 0.25},
    "mobilenet_v2": {"depth_multiplier": 0.35},
    "mobilevit": {"neck_hidden_sizes": [16, 16, 24, 32, 32, 48, 64]},
    "mobilevitv2": {"width_multiplier": 0.25},
    "perceiver": {"num_latents": 16, "d_latents": WIDTH, "num_self_attends_per_block": 1},
    "reformer": {
        "axial_pos_shape": [8, 10],
        "axial_pos_embds_dim": [16, 48],
        "attn_layers": ["local", "lsh"],
        "local_attn_chunk_length": WINDOW,
        "lsh_attn_chunk_length": WINDOW,
        "hash_seed": 0,
    },
    "regnet": {"groups_width": 16},
    "textnet": {"stem_out_channels": 32},
    "xmod": {"default_language": "en_XX"},
}


def small_config(name: str, vocabulary: dict[str, int]) -> transformers.PreTrainedConfig:
    """`vocabulary` has the tokenizer's size and its special tokens' ids, under the names that configs give them."""
    default = transformers.CONFIG_MAPPING[name]()
    return type(default)(**_changes(default, vocabulary) | {"num_labels": LABELS} | OVERRIDES.get(name, {}))


def _changes(config: transformers.PreTrainedConfig, vocabulary: dict[str, int]) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for key, old in config.to_dict().items():
        inner = getattr(config, key, None) if key in config.sub_configs else None
        if inner is not None:
            changes[key] = {"model_type": inner.model_type, **_changes(inner, vocabulary)}
        elif key in vocabulary:
            changes[key] = vocabulary[key]
        elif type(old) is int and (new := _looked_up(_NUMBERS, key)):
            changes[key] = new
        elif isinstance(old, list | tuple) and (rule := _looked_up(_STAGES, key)):
            changes[key] = [rule(stage, number) for stage, number in enumerate(old)]
    return changes


def _looked_up(rules: dict[str, Any], key: str) -> Any:
    return next((rule for pattern, rule in rules.items() if re.fullmatch(pattern, key)), None)
