"""Tiny models of transformers' causal families, made by shrinking whichever sizes a config has."""

import inspect

import transformers

_SIZES = {
    64: "hidden_size d_model n_embd embed_dim word_embed_proj_dim embedding_size emb_dim",
    96: "intermediate_size ffn_dim n_inner ffn_hidden_size d_ff dff decoder_ffn_dim "
    "intermediate_size_mlp dense_intermediate_size",
    128: "vocab_size vocab_size_per_layer_input max_position_embeddings n_positions",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size q_lora_rank kv_lora_rank",
    16: "head_dim global_head_dim v_head_dim kv_channels qk_rope_head_dim qk_nope_head_dim "
    "linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input mamba_d_state "
    "mamba_d_head mamba_head_dim ssm_state_size mamba_chunk_size",
    8: "rotary_dim mamba_n_heads mamba_num_heads",
    5: "sliding_window window_size attention_chunk_size",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers num_attention_heads n_head "
    "n_heads num_heads attention_heads decoder_attention_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts linear_num_value_heads",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk linear_num_key_heads",
    1: "n_group topk_group first_k_dense_replace n_groups",
    0: "pad_token_id bos_token_id eos_token_id num_kv_shared_layers",
}
_USUAL = {name: size for size, names in _SIZES.items() for name in names.split()}
_USUAL |= {"initializer_range": 0.15, "init_std": 0.15, "is_decoder": True}
_BASIC = (
    "hidden_size",
    "intermediate_size",
    "vocab_size",
    "num_hidden_layers",
    "num_attention_heads",
)
_SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 128},
    "fuyu": {"text_config": {"model_type": "persimmon", **{name: _USUAL[name] for name in _BASIC}}},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}

# The least that each family gets. Left out are those with other modalities, and a few that no
# shrunken config builds.
_RUNNERS = {
    "layered": """
        afmoe apertus arcee aria_text bitnet cohere cohere2 cohere2_moe cwm dots1 ernie4_5
        ernie4_5_moe exaone4 exaone_moe flex_olmo fuyu gemma gemma2 gemma3_text gemma3n_text
        gemma4_text gemma4_unified_text glm glm4 glm4_moe gpt-sw3 gpt2 gpt_bigcode gpt_neox gpt_oss
        granite granite_swa granitemoe granitemoe_swa granitemoeshared helium hunyuan_v1_dense
        hunyuan_v1_moe hy_v3 hyperclovax jais2 laguna lfm2 llama mellum mimo_v2_flash minimax_m2
        minimax_m3_vl_text ministral ministral3 mistral mixtral modernbert-decoder nanochat nemotron
        olmo olmo2 olmo3 olmo_hybrid olmoe persimmon phi phi3 phimoe qwen2 qwen2_moe qwen3
        qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next seed_oss smollm3 solar_open stablelm
        starcoder2 vaultgemma
    """,
    "whole": """
        axk1 axk2 bamba bert bert-generation biogpt codegen ctrl deepseek_v2 deepseek_v3
        deepseek_v32 diffllama doge electra ernie falcon falcon_h1 glm4_moe_lite glm_moe_dsa
        gpt_neox_japanese gptj granitemoehybrid hrm_text hy_v4 inkling_text jamba jetmoe kimi_linear
        lfm2_moe llama4_text longcat_flash minicpm3 nemotron_h opt roc_bert xglm youtu
        zamba2 zaya
    """,
    "refused": """
        bart big_bird bigbird_pegasus blenderbot blenderbot-small bloom camembert cpmant
        data2vec-text deepseek_v4 falcon_mamba gpt_neo mamba marian mbart megatron-bert minimax
        moshi mpt mvp openai-gpt pegasus plbart prophetnet recurrent_gemma rembert roberta
        roberta-prelayernorm roformer rwkv trocr whisper xlm xlm-roberta xlm-roberta-xl xlnet xlstm
    """,
}
FAMILIES = {family: runner for runner, names in _RUNNERS.items() for family in names.split()}


def tiny_family(family, **settings):
    kind = transformers.CONFIG_MAPPING[family]
    taken = inspect.signature(kind).parameters
    sizes = {name: size for name, size in _USUAL.items() if name in taken}
    if "kv_lora_rank" in taken:  # latent attention has a key head for each query head
        sizes["num_key_value_heads"] = sizes["num_attention_heads"]
    config = kind(**sizes | _SPECIAL.get(family, {}) | settings)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
