"""Rejects the fields that change a response in vLLM or OpenAI's API, and are not implemented."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from llm_core.errors import RequestError
from llm_core.openai.parsing import parse_json
from llm_runtime.api.protocol import RAW_NULL

_MAX_DEFAULT_BYTES = 64


class _UnsupportedField(NamedTuple):
    recommendation: str = "remove it"
    # Values without an effect, which some clients always send. Null is always accepted.
    defaults: tuple[object, ...] = (False, [], {})


class UnsupportedFields:
    def __init__(self, fields: Mapping[str, _UnsupportedField]) -> None:
        self.fields = fields
        self._extended_types: dict[type, type] = {}

    def parse_body[T: msgspec.Struct](self, data: bytes, body_type: type[T]) -> T:
        """Parse `data` in one pass, and raise a `RequestError` if it sets one of the fields."""
        if body_type not in self._extended_types:
            self._extended_types[body_type] = msgspec.defstruct(
                body_type.__name__,
                [(name, msgspec.Raw, RAW_NULL) for name in self.fields],
                bases=(body_type,),
                kw_only=True,
            )
        body: T = parse_json(data, self._extended_types[body_type])
        self._reject_fields(body)
        return body

    def _reject_fields(self, body: msgspec.Struct) -> None:
        for name, field in self.fields.items():
            raw = getattr(body, name)
            if raw == RAW_NULL:
                continue
            if len(raw) > _MAX_DEFAULT_BYTES or parse_json(raw, object, name) not in field.defaults:
                raise RequestError(f"{name} is not supported; {field.recommendation}", param=name)


_MULTIMODAL_FIELDS = {
    "media_io_kwargs": _UnsupportedField(),
    "mm_processor_kwargs": _UnsupportedField(),
}
_TEMPLATE_FIELDS = {
    "chat_template": _UnsupportedField("set CONV_TEMPLATE on the server", ()),
    **_MULTIMODAL_FIELDS,
}
_GENERATION_FIELDS = {
    "ec_transfer_params": _UnsupportedField(),
    "kv_transfer_params": _UnsupportedField(),
    "logits_processors": _UnsupportedField(),
    "return_weight_versions": _UnsupportedField(),
    "vllm_xargs": _UnsupportedField(),
}

CHAT = UnsupportedFields(
    {
        **_GENERATION_FIELDS,
        **_TEMPLATE_FIELDS,
        "audio": _UnsupportedField(),
        "functions": _UnsupportedField("use tools"),
        "return_prompt_text": _UnsupportedField("use /tokenize"),
        "web_search_options": _UnsupportedField(defaults=()),
    }
)
COMPLETIONS = UnsupportedFields(
    {**_GENERATION_FIELDS, "prompt_embeds": _UnsupportedField("use prompt")}
)
EMBEDDINGS = UnsupportedFields(
    {
        **_MULTIMODAL_FIELDS,
        "embed_dtype": _UnsupportedField("vectors are float32", ("float32",)),
        "endianness": _UnsupportedField("vectors are little-endian", ("native", "little")),
        "messages": _UnsupportedField("use input"),
        "normalize": _UnsupportedField("the model's configuration sets it", (True,)),
        "padding": _UnsupportedField(defaults=("do_not_pad",)),
        "use_activation": _UnsupportedField("the model's configuration sets it", (True,)),
    }
)
TOKENIZE = UnsupportedFields({**_TEMPLATE_FIELDS, "return_token_strs": _UnsupportedField()})
SCORING = UnsupportedFields(
    {
        **_MULTIMODAL_FIELDS,
        "add_special_tokens": _UnsupportedField(defaults=(True,)),
        "chat_template_kwargs": _UnsupportedField("format the query and documents yourself"),
        "instruction": _UnsupportedField("put it in the query", ("",)),
        "max_chunks_per_doc": _UnsupportedField("split long documents yourself", (1,)),
        "padding": _UnsupportedField(defaults=("do_not_pad",)),
        "rank_fields": _UnsupportedField("put those fields in each document's text", (["text"],)),
    }
)
# A form's values are all strings.
TRANSCRIPTIONS = UnsupportedFields(
    {
        "hotwords": _UnsupportedField("use prompt", ()),
        "to_language": _UnsupportedField(defaults=()),
        "vllm_xargs": _UnsupportedField(defaults=()),
    }
)
