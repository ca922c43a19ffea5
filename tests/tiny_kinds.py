"""Tiny random checkpoints of NLI models, sparse and multi-vector encoders, detectors and readers of images."""

import json

import torch
import transformers
from tiny_models import SIZES, save_bert, save_byte_tokenizer, save_image_processor

NLI = ("contradiction", "neutral", "entailment")


def save_nli(folder, classes=NLI):
    named = {"id2label": dict(enumerate(classes)), "label2id": {name: at for at, name in enumerate(classes)}}
    return save_bert(folder, "BertForSequenceClassification", max_position_embeddings=80, **named)


def save_sparse(folder, max_active_dims=None, prompts=None, **pooling):
    from sentence_transformers import SparseEncoder
    from sentence_transformers.sparse_encoder.modules import SpladePooling, Transformer

    base = Transformer(str(save_bert(folder / "base", "BertForMaskedLM")), transformer_task="fill-mask")
    model = SparseEncoder(modules=[base, SpladePooling(**pooling)], max_active_dims=max_active_dims, prompts=prompts)
    model.save(str(folder / "model"), create_model_card=False)
    return folder / "model"


def save_multi_vector(folder, mask=None, **transformer):
    from sentence_transformers import MultiVectorEncoder
    from sentence_transformers.base.modules import Dense, Normalize, Transformer
    from sentence_transformers.multi_vector_encoder.modules import MultiVectorMask

    base, tokens = Transformer(str(save_bert(folder / "base")), **transformer), "token_embeddings"
    dense = Dense(64, 24, False, torch.nn.Identity(), module_input_name=tokens, module_output_name=tokens)
    modules = [base, dense, MultiVectorMask(**(mask or {})), Normalize(module_input_name=tokens)]
    model = MultiVectorEncoder(modules=modules, prompts={"query": "q ", "document": "d "})
    model.save(str(folder / "model"), create_model_card=False)
    return folder / "model"


def save_detector(folder, family="detr"):
    torch.manual_seed(0)
    classes = {"id2label": dict(enumerate(["cat", "dog", "bird"]))}
    stages = ["stage2", "stage3", "stage4"] if family.startswith("rt_detr") else ["stage2"]
    widths = {"embedding_size": 8, "hidden_sizes": [8, 16, 16, 16], "depths": [1] * 4, "out_features": stages}
    sizes = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in _DETECTOR_SIZES.items()}
    size = {"shortest_edge": 64, "longest_edge": 112}
    if family == "rt_detr_v2":
        sizes |= {"encoder_in_channels": [16] * 3, "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
        sizes["decoder_layers"] = 2  # Transformers ties each later layer's boxes to the first's
    if family == "yolos":
        config = transformers.YolosConfig(image_size=[64, 96], num_detection_tokens=6, **SIZES, **classes)
    else:
        backbone = transformers.ResNetConfig(**widths)
        config = transformers.AutoConfig.for_model(
            family, backbone_config=backbone, d_model=32, num_queries=6, **sizes, **classes
        )
    model = transformers.AutoModelForObjectDetection.from_config(config)
    for name, weight in model.named_parameters():  # as they start, all boxes are nearly the same
        if "backbone" not in name and weight.ndim > 1:
            torch.nn.init.normal_(weight, std=1 if "embed" in name or "tokens" in name else 0.15)
    if family == "rt_detr_v2":  # it chooses its queries by score, and the scores tie until the batch norms are set
        size = {"height": 96, "width": 96}
        with torch.no_grad():
            for _ in range(30):
                model.train()(torch.rand(4, 3, 4, 4).repeat_interleave(24, 2).repeat_interleave(24, 3))
    model.save_pretrained(folder)
    kind = type(config).__name__.replace("V2", "").replace("Config", "ImageProcessor")
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_processor_type": kind, "size": size}))
    return folder


_DETECTOR_SIZES = {"layers": 1, "attention_heads": 2, "ffn_dim": 48}


def save_image_reader(folder, family="trocr", width=64):
    torch.manual_seed(0)
    encoder = transformers.ViTConfig(image_size=32, patch_size=8, initializer_range=0.1, **SIZES)
    sizes = {"decoder_ffn_dim": 96, "init_std": 0.2} if family == "trocr" else {"initializer_range": 0.2}
    sizes |= {"hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 40}
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    decoder = transformers.AutoConfig.for_model(family, vocab_size=save_byte_tokenizer(folder), **sizes, **ids)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    model = transformers.VisionEncoderDecoderModel(config)
    model.generation_config.update(decoder_start_token_id=1, **ids)
    model.save_pretrained(folder)
    save_image_processor(folder)
    return folder
