"""What a checkpoint calls each of the transformer's tensors."""

_OUTER = {
    "patches": "x_embedder",
    "time": "t_embedder.mlp",
    "null_caption": "y_embedder.null_caption_embedding",
    "text_projection": "y_embedder.y_proj_xattn.0",
    "text_condition": "y_embedder.y_proj_adaln.0",
    "bands": "rope.bands",
    "blocks": "videodit_blocks.layers",
    "final_norm": "videodit_blocks.final_layernorm",
    "head": "final_linear.linear",
}
_LAYER = {
    "gates": "ada_modulate_layer.proj.0",
    "attention_norm": "self_attention.linear_qkv.layer_norm",
    "q": "self_attention.linear_qkv.q",
    "k": "self_attention.linear_qkv.k",
    "v": "self_attention.linear_qkv.v",
    "text_q": "self_attention.linear_qkv.qx",
    "text_kv": "self_attention.linear_kv_xattn",
    "q_norm": "self_attention.q_layernorm",
    "k_norm": "self_attention.k_layernorm",
    "text_q_norm": "self_attention.q_layernorm_xattn",
    "text_k_norm": "self_attention.k_layernorm_xattn",
    "out": "self_attention.linear_proj",
    "attention_post_norm": "self_attn_post_norm",
    "mlp_norm": "mlp.layer_norm",
    "fc1": "mlp.linear_fc1",
    "fc2": "mlp.linear_fc2",
    "mlp_post_norm": "mlp_post_norm",
}


def stored_name(name: str) -> str:
    first, *rest = name.split(".")
    if first == "blocks":
        rest[1] = _LAYER[rest[1]]
    return ".".join([_OUTER[first], *rest])
