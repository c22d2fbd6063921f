"""A random cross-encoder and a random Whisper, for tests that have no network."""

import numpy as np
import torch
import transformers
from tokenizers import pre_tokenizers
from transformers.models.whisper.tokenization_whisper import LANGUAGES

WORDS = [f"word{index}" for index in range(251)]
WHISPER_TOKENS = [
    *("endoftext", "startoftranscript", *list(LANGUAGES)[:99], "translate", "transcribe"),
    *("startoflm", "startofprev", "nospeech", "notimestamps"),
]


def write_cross_encoder(directory):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(directory)
    config = transformers.BertConfig(
        vocab_size=len(tokens),
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_labels=1,
        initializer_range=0.08,
    )
    torch.manual_seed(0)
    transformers.BertForSequenceClassification(config).save_pretrained(directory)
    return directory


def write_whisper(directory):
    special_tokens = [f"<|{name}|>" for name in WHISPER_TOKENS]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *special_tokens]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    tokenizer = transformers.WhisperTokenizer(vocab=vocabulary, merges=[])
    tokenizer.add_tokens(special_tokens, special_tokens=True)
    tokenizer.add_tokens([f"<|{index / 50:.2f}|>" for index in range(1501)])
    feature_extractor = transformers.WhisperFeatureExtractor()
    transformers.WhisperProcessor(feature_extractor, tokenizer).save_pretrained(directory)
    end_id = vocabulary["<|endoftext|>"]
    config = transformers.WhisperConfig(
        vocab_size=len(tokenizer),
        d_model=128,
        **dict.fromkeys(["encoder_layers", "decoder_layers"], 2),
        **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
        **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 256),
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], end_id),
        decoder_start_token_id=vocabulary["<|startoftranscript|>"],
        begin_suppress_tokens=None,
        init_std=0.2,
    )
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(config)
    # Only text tokens get large logits, so that an output is neither empty nor all timestamps.
    model.get_input_embeddings().weight.data[:end_id] *= 4
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=config.decoder_start_token_id, is_multilingual=True
    )
    model.save_pretrained(directory)
    return directory


def create_chirp(seconds, start_hertz):
    """Return 16-bit samples at 16 kHz, of a tone whose pitch rises."""
    times = np.arange(seconds * 16_000) / 16_000
    return (8000 * np.sin(2 * np.pi * times * (start_hertz + 40 * times))).astype(np.int16)
