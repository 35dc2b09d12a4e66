"""The JSON files of the checkpoint and of its drafters, with the release's keys."""

from tokenizers import Tokenizer

from pocket import decoder, drafters, layers, pictures, tokens, tower
from pocket.batches import MAX_POSITIONS
from pocket.chats import Json
from pocket.skills import IMAGE

_MERGING = {
    "image_token_compression_method": "patch_merge",
    "spatial_merge_size": tower.MERGE,
    "temporal_patch_size": 2,
}
_MXFP8 = {"quant_method": "mxfp8", "activation_scheme": "dynamic", "weight_block_size": [1, 32]}
_SIZES = {
    "hidden_size": decoder.HIDDEN,
    "num_key_value_heads": 1,
    "head_dim": layers.HEAD_WIDTH,
    "vocab_size": tokens.VOCABULARY,
    "max_position_embeddings": MAX_POSITIONS,
    "rms_norm_eps": layers.NORM_EPSILON,
    "tie_word_embeddings": False,
}
_ARITHMETIC = {
    "use_gemma_norm": True,
    "attention_output_gate": False,
    "rope_theta": decoder.ROPE_THETA,
    "rotary_dim": decoder.ROTARY_WIDTH,
    "partial_rotary_factor": decoder.ROTARY_WIDTH / layers.HEAD_WIDTH,
    "hidden_act": "swigluoai",
    "swiglu_alpha": layers.SWIGLU_ALPHA,
    "swiglu_limit": layers.SWIGLU_LIMIT,
    "use_qk_norm": True,
    "qk_norm_type": "per_head",
}
_DRAFT_LAYERS = {
    "num_hidden_layers": drafters.LAYERS,
    "layer_types": ["sliding_attention"] * drafters.LAYERS,
    "sliding_window": drafters.WINDOW,
}


def _text_config() -> Json:
    return {
        **_SIZES,
        **_ARITHMETIC,
        "num_hidden_layers": decoder.LAYERS,
        "num_attention_heads": decoder.HEADS,
        "intermediate_size": decoder.EXPERT_WIDTH,
        "dense_intermediate_size": decoder.DENSE_WIDTH,
        "shared_intermediate_size": decoder.SHARED_WIDTH,
        "num_local_experts": decoder.EXPERTS,
        "num_experts_per_tok": decoder.EXPERTS_PER_TOKEN,
        "n_shared_experts": 1,
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "routed_scaling_factor": decoder.ROUTED_SCALE,
        "moe_layer_freq": [int(layer >= decoder.DENSE_LAYERS) for layer in range(decoder.LAYERS)],
        "sparse_attention_config": {
            "use_sparse_attention": True,
            "sparse_index_dim": layers.HEAD_WIDTH,
            "sparse_num_index_heads": 1,
            "sparse_topk_blocks": decoder.INITIAL_BLOCKS + decoder.LOCAL_BLOCKS + decoder.CHOSEN_BLOCKS,
            "sparse_block_size": decoder.BLOCK_TOKENS,
            "sparse_score_type": "max",
            "sparse_init_block": decoder.INITIAL_BLOCKS,
            "sparse_local_block": decoder.LOCAL_BLOCKS,
            "sparse_attention_freq": [1] * decoder.LAYERS,
            "sparse_disable_index_value": [1] * decoder.LAYERS,
        },
        "architectures": ["MiniMaxM3SparseForCausalLM"],
    }


def _vision_config() -> Json:
    return {
        "model_type": "clip_vision_model",
        "hidden_size": tower.WIDTH,
        "num_attention_heads": tower.HEADS,
        "num_hidden_layers": tower.LAYERS,
        "intermediate_size": tower.MLP_WIDTH,
        "patch_size": pictures.PATCH,
        "num_channels": 3,
        "projection_dim": decoder.HIDDEN,
        "position_embedding_type": "rope",
        "rope_mode": "3d",
        "rope_theta": tower.ROPE_THETA,
        "hidden_act": "gelu",
        "layer_norm_eps": tower.NORM_EPSILON,
        "img_token_compression_config": _MERGING,
        "vision_segment_max_frames": 4,
    }


def model_config(tokenizer: Tokenizer) -> Json:
    moe_layers = range(decoder.DENSE_LAYERS, decoder.LAYERS)
    routers = [f"language_model.model.layers.{layer}.block_sparse_moe.gate" for layer in moe_layers]
    plain = ["lm_head", "model.embed_tokens", "multi_modal_projector", "patch_merge_mlp", "vision_tower"]
    return {
        "_name_or_path": "sluice-pocket",  # by which the server knows to say that this is a demonstration
        "architectures": ["MiniMaxM3SparseForConditionalGeneration"],
        "model_type": "minimax_m3_vl",
        "text_config": _text_config(),
        "vision_config": _vision_config(),
        "img_token_compression_config": _MERGING,
        "image_token_index": tokenizer.token_to_id(IMAGE),
        "video_token_index": tokenizer.token_to_id(tokens.VIDEO),
        "multimodal_projector_bias": True,
        "projector_hidden_act": "gelu",
        "projector_hidden_size": tower.PROJECTOR_WIDTH,
        "vision_feature_layer": -1,
        "vision_feature_select_strategy": "full",
        "torch_dtype": "bfloat16",
        "quantization_config": {
            **_MXFP8,
            "ignored_layers": routers + plain,
            "group_size": 16,
            "moe_quant_algo": "NVFP4",
            "moe_quant_format": "nvfp4-pack-quantized",
        },
    }


def generation_config(tokenizer: Tokenizer) -> Json:
    return {
        "bos_token_id": tokenizer.token_to_id(tokens.START_OF_TURN),
        "eos_token_id": tokenizer.token_to_id(tokens.END_OF_TURN),
        "do_sample": True,
        "temperature": 1.0,
        "top_p": 0.95,
    }


def preprocessor_config() -> Json:
    return {
        "image_mean": pictures.MEAN,
        "image_std": pictures.DEVIATION,
        "patch_size": pictures.PATCH,
        "img_token_compression_config": _MERGING,
    }


def dspark_config(mask_token: int) -> Json:
    text = {
        **_SIZES,
        **_ARITHMETIC,
        **_DRAFT_LAYERS,
        "num_attention_heads": drafters.HEADS,
        "dense_intermediate_size": drafters.MLP_WIDTH,
        "dspark_use_dense_ffn": True,
        "dspark_ffn_hidden_size": drafters.MLP_WIDTH,
        "dspark_block_size": drafters.DRAFTS,
        "dspark_noise_token_id": mask_token,
        "dspark_target_layer_ids": drafters.TAPS,
        "dspark_markov_rank": drafters.RANK,
        "dspark_markov_head_type": "vanilla",
        "dspark_aux_gemm_precision": "bf16",
        "dspark_hybrid_context_fusion": False,
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
        "dflash_config": {
            **_DRAFT_LAYERS,
            "num_target_layers": decoder.LAYERS,
            "context_source": "target_layers",
            "block_size": drafters.DRAFTS,
            "mask_token_id": mask_token,
            "target_layer_ids": drafters.TAPS,
        },
    }
    return {
        "architectures": ["DSparkMiniMaxDraftModel"],
        "model_type": "minimax_m3_vl",
        "dtype": "bfloat16",
        "text_config": text,
        "quantization_config": _MXFP8,
    }


def dflash2_config(mask_token: int) -> Json:
    return {
        "architectures": ["DFlash2DraftModel"],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        **_SIZES,
        **_DRAFT_LAYERS,
        "num_attention_heads": drafters.HEADS,
        "intermediate_size": drafters.MLP_WIDTH,
        "hidden_act": "silu",
        "attention_bias": False,
        "is_causal": False,
        "use_sliding_window": True,
        "num_target_layers": decoder.LAYERS,
        "rope_parameters": {"rope_theta": drafters.DFLASH_THETA, "rope_type": "default"},
        "dflash_config": {
            "block_size": drafters.DRAFTS + 1,
            "conv_group_size": drafters.CONVOLUTION_GROUP,
            "conv_kernel_size": 2,
            "mask_token_id": mask_token,
            "selector_rank": drafters.RANK,
            "selector_top_k": drafters.CANDIDATES,
            "target_layer_ids": drafters.TAPS,
        },
    }
