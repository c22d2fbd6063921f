"""The JSON types that the page exchanges with the server: chat requests, events and models."""

from collections.abc import AsyncGenerator
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from llm_core.openai.protocol import TextPart
from llm_core.openai.tasks import Task


class InlineImageUrl(Struct, gc=False):
    # With a remote URL, the moderator and the model could be served different images.
    url: Annotated[str, Meta(pattern="^data:image/")]


class InlineImagePart(Struct, tag="image_url", gc=False):
    image_url: InlineImageUrl


class PlaygroundMessage(Struct, gc=False):
    role: Literal["system", "user", "assistant"]
    content: str | Annotated[list[TextPart | InlineImagePart], Meta(max_length=17)]

    @property
    def parts(self) -> list[TextPart | InlineImagePart]:
        return [TextPart(self.content)] if isinstance(self.content, str) else self.content


class PlaygroundChatRequest(Struct, omit_defaults=True):
    """A chat request with only the fields that the page has, so all its text can be moderated."""

    messages: Annotated[list[PlaygroundMessage], Meta(min_length=1, max_length=1000)]
    model: str | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    max_tokens: Annotated[int, Meta(ge=1, le=2**31 - 1)] | None = None

    @property
    def texts(self) -> list[str]:
        return [
            part.text
            for message in self.messages
            for part in message.parts
            if isinstance(part, TextPart)
        ]

    @property
    def images(self) -> list[InlineImagePart]:
        return [
            part
            for message in self.messages
            for part in message.parts
            if isinstance(part, InlineImagePart)
        ]


class FallbackEvent(Struct, tag="fallback"):
    """The first event, if a fallback model responds instead of the requested one."""

    model: str


class TextEvent(Struct, tag="words", omit_defaults=True):
    text: str = ""
    reasoning: str = ""


class EndEvent(Struct, tag="end", omit_defaults=True):
    is_truncated: bool = field(default=False, name="is_cut_short")
    first_token_seconds: float | None = None
    tokens: int | None = None
    tokens_per_second: float | None = None


type ChatEvents = AsyncGenerator[FallbackEvent | TextEvent | EndEvent, None]


PLAYGROUND_MODELS_PATH = "/playground/models"


class PlaygroundModel(Struct, frozen=True):
    name: str
    title: str = ""
    description: str = ""
    link: str = ""
    supports_images: bool | None = field(default=None, name="takes_images")  # None if unknown
    supports_prompt_inspection: bool = field(default=True, name="shows_prompt")
    is_scaled_to_zero: bool = field(default=False, name="is_asleep")
    is_down: bool = False
    is_loaded: bool | None = None  # None outside a model repository
    task: Task = "generate"
    temperature: float | None = None
    top_p: float | None = None
    in_text_arena: bool = True
    in_vision_arena: bool = False
    is_blind_only: bool = False


class PlaygroundModelList(Struct):
    """The response of `PLAYGROUND_MODELS_PATH`, which the page and a gateway both read."""

    models: list[PlaygroundModel]
    arenas: list[str] = []
