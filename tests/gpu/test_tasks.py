"""Cross-encoders and Whisper on a GPU, against transformers on the CPU."""

import io
import wave
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from tests.support.generated_task_models import (
    WORDS,
    create_chirp,
    write_cross_encoder,
    write_whisper,
)

pytestmark = pytest.mark.gpu


@pytest.mark.xdist_group("rerank")
@pytest.mark.parametrize("engine", ["vllm", "deepspeed"])
@torch.no_grad()
def test_rerank_scores_match_transformers(tmp_path, start_server, engine):
    query = " ".join(WORDS[:7])
    documents = [" ".join(WORDS[length : 2 * length]) for length in range(1, 120, 5)]
    with start_server(write_cross_encoder(tmp_path), ENGINE=engine, DTYPE="float16") as server:
        body = {"query": query, "documents": documents, "use_activation": False}
        results = server.post("/v1/rerank", body).json()["results"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    inputs = tokenizer([query] * len(documents), documents, padding=True, return_tensors="pt")
    scores = {result["index"]: result["relevance_score"] for result in results}
    assert scores == pytest.approx(dict(enumerate(model(**inputs).logits[:, 0].tolist())), abs=0.03)


def encode_wav(samples):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 16_000, 0, "NONE", ""))
        writer.writeframes(samples.tobytes())
    return file.getvalue()


@pytest.mark.xdist_group("whisper")
@torch.no_grad()
def test_concurrent_transcriptions_match_transformers(tmp_path, start_server):
    clips = [create_chirp(5 + 4 * index, 200 * (index + 1)) for index in range(6)]

    def transcribe(samples, **fields):
        fields |= {"response_format": "verbose_json", "max_completion_tokens": 12}
        files = {"file": encode_wav(samples)}
        response = server.post("/v1/audio/transcriptions", files=files, data=fields)
        assert response.ok, response.text
        return response.json()

    with start_server(write_whisper(tmp_path), DTYPE="float16") as server:
        with ThreadPoolExecutor(len(clips)) as pool:
            results = list(pool.map(lambda samples: transcribe(samples, language="de"), clips))
        long_result = transcribe(create_chirp(70, 100), prompt="Hello")
    assert len({segment["seek"] for segment in long_result["segments"]}) == 3
    assert long_result["language"]

    processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(tmp_path)
    prompt = processor.tokenizer.convert_tokens_to_ids(
        ["<|startoftranscript|>", "<|de|>", "<|transcribe|>", "<|0.00|>"]
    )
    outputs = [result["segments"][0]["tokens"] for result in results]
    assert len(set(map(tuple, outputs))) > 1, "the output must depend on the audio"
    for samples, token_ids, result in zip(clips, outputs, results, strict=True):
        inputs = processor(samples / 2**15, sampling_rate=16_000, return_tensors="pt")
        logits = model(**inputs, decoder_input_ids=torch.tensor([prompt + token_ids])).logits
        logprobs = logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        expected = logprobs[range(len(token_ids)), token_ids].mean().item()
        assert result["segments"][0]["avg_logprob"] == pytest.approx(expected, abs=0.15)
