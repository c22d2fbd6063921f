"""Small random models with a generated tokenizer, for tests that have no network."""

from benchmarks.gpu.synthetic_model import write_tokenizer
from tests.support.tiny_models import create_tiny_model

VOCABULARY_SIZE = 4096
# Sizes that every GPU kernel accepts.
_MODEL_CONFIG = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 256,
    "intermediate_size": 512,
    "head_dim": 64,
    "attention_bias": True,  # which Marlin reorders
    "max_position_embeddings": 1024,
    "initializer_range": 0.08,
}


def write_generated_model(directory, model_type="llama", **config_overrides):
    create_tiny_model(model_type, **_MODEL_CONFIG | config_overrides).save_pretrained(directory)
    write_tokenizer(directory, VOCABULARY_SIZE)
    return directory
