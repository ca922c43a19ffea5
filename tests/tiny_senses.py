"""Tiny random checkpoints that hear, or that match images with texts."""

import json

import torch
import transformers
from tiny_models import SIZES, WORDS, save_byte_tokenizer, save_image_processor

LETTERS = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ'"]
WHISPER_SIZES = {"layers": 1, "attention_heads": 2, "ffn_dim": 96}


def save_wav2vec2(folder, masked=False, norm=None, lower_case=False, head="Wav2Vec2ForCTC"):
    torch.manual_seed(0)
    config = transformers.Wav2Vec2Config(
        **{**SIZES, "num_hidden_layers": 1},
        vocab_size=len(LETTERS),
        conv_dim=(16, 16, 32),
        conv_kernel=(10, 8, 8),
        conv_stride=(5, 8, 8),
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
        feat_extract_norm=norm or ("layer" if masked else "group"),
        do_stable_layer_norm=masked,
        initializer_range=0.1,
    )
    getattr(transformers, head)(config).save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({letter: index for index, letter in enumerate(LETTERS)}))
    transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json", do_lower_case=lower_case).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor(return_attention_mask=masked).save_pretrained(folder)
    return folder


def save_whisper(folder):
    torch.manual_seed(0)
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in WHISPER_SIZES.items()}
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(
        vocab_size=save_byte_tokenizer(folder),
        d_model=64,
        max_source_positions=100,
        max_target_positions=40,
        init_std=0.2,
        **{"begin_suppress_tokens": None, **sizes, **ids},
    )
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        lang_to_id={"<|en|>": 2, "<|de|>": 3},
        task_to_id={"transcribe": 4},
        no_timestamps_token_id=262,
        **{"is_multilingual": True, "suppress_tokens": [1, 2, 3, 4, 262], "begin_suppress_tokens": [0], **ids},
    )
    model.save_pretrained(folder)
    transformers.WhisperFeatureExtractor(chunk_length=2).save_pretrained(folder)
    return folder


def save_towers(folder, family):
    """`family` is "CLIP" or "Siglip"."""
    torch.manual_seed(0)
    ends = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    text = {**SIZES, **ends, "vocab_size": len(WORDS), "max_position_embeddings": 40}
    vision = {**SIZES, "num_hidden_layers": 1, "image_size": 32, "patch_size": 8}
    config = getattr(transformers, f"{family}Config")(text_config=text, vision_config=vision)
    model = getattr(transformers, f"{family}Model")(config)
    names = ["input_ids", "attention_mask"]
    if family == "Siglip":  # as training leaves them, and as its tokenizer has it
        model.logit_bias.data.fill_(-3)
        model.logit_scale.data.fill_(3)
        names = ["input_ids"]
    model.save_pretrained(folder)
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocab=vocabulary, model_input_names=names).save_pretrained(folder)
    save_image_processor(folder)
    return folder
