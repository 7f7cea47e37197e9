#include "src/architecture/config.h"

static const Choice HEADS[] = {{"own", HEAD_OWN}, {"no_bias", HEAD_NO_BIAS}, {"tied", HEAD_TIED}, {0}};
static const Choice HF_HEADS[] = {{"true", HEAD_TIED}, {"false", HEAD_NO_BIAS}, {0}};

static const Choice GELUS[] = {{"erf", GELU_ERF}, {"tanh", GELU_TANH}, {0}};
static const Choice HF_GELUS[] = {{"\"gelu\"", GELU_ERF},
                                  {"\"gelu_new\"", GELU_TANH},
                                  {"\"gelu_pytorch_tanh\"", GELU_TANH},
                                  {"\"gelu_fast\"", GELU_TANH},
                                  {0}};

#define SIZE(key, member, fallback, most) INTEGER_FIELD(key, ModelConfig, member, fallback, 1, most)
#define SWITCH(member, fallback) BOOLEAN_FIELD(#member, ModelConfig, member, fallback)
#define CHOICE(member, choices, fallback) CHOICE_FIELD(#member, ModelConfig, member, choices, fallback)

// clang-format off
const ModelField MODEL_FIELDS[] = {
    {{SIZE("layers", layers, "4", 1 << 14), .help = "transformer layers"},
     SAVED_FIXED, .common = true, .in_every_file = true, .hf_key = "n_layer", .hf_default = "12"},
    {{SIZE("heads", heads, "4", 1 << 20), .help = "attention heads; must divide the width"},
     SAVED_FIXED, .in_every_file = true, .hf_key = "n_head", .hf_default = "12"},
    {{SIZE("width", width, "128", 1 << 20), .help = "size of the residual stream"},
     SAVED_FIXED, .common = true, .in_every_file = true, .hf_key = "n_embd", .hf_default = "768"},
    {{SIZE("context", context, "64", 1 << 24), .help = "tokens in a sequence; with a saved model, its own or fewer"},
     SAVED_MAY_SHRINK, .common = true, .in_every_file = true, .hf_key = "n_positions", .hf_default = "1024"},
    {{SIZE("vocab_size", vocab, "[the tokenizer's]", 1 << 24), .help = "a larger vocabulary, for benchmarks of real shapes"},
     SAVED_FIXED, .in_every_file = true, .hf_key = "vocab_size", .hf_default = "50257"},
    {{SWITCH(qk_norm, "off"), .help = "RMS-normalize each head's queries and keys"},
     SAVED_MAY_CHANGE, .in_every_file = true},
    {{SWITCH(attn_scale, "on"), .help = "divide attention scores by sqrt(head size)"},
     SAVED_MAY_CHANGE, .in_every_file = true, .hf_key = "scale_attn_weights", .hf_default = "true"},
    {{NUMBER_FIELD("embed_gain", ModelConfig, embed_gain, "1", 0, HUGE_FLOAT), .above_min = true,
      .help = "multiply the sum of the embeddings"},
     SAVED_MAY_CHANGE, .in_every_file = true},
    {{CHOICE(gelu, GELUS, "erf"), .help = "exact GELU, or GPT-2's approximation"},
     SAVED_MAY_CHANGE, .hf_key = "activation_function", .hf_default = "\"gelu_new\"", .hf_choices = HF_GELUS},
    {{CHOICE(head, HEADS, "own"), .help = "a matrix with a bias or without, or the token embeddings"},
     SAVED_FIXED, .hf_key = "tie_word_embeddings", .hf_default = "true", .hf_choices = HF_HEADS},
};
// clang-format on
const int MODEL_FIELD_COUNT = sizeof MODEL_FIELDS / sizeof *MODEL_FIELDS;
