"""Model adapters match a model by name, and provide its default template and its tokenizer."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from llm_runtime.prompts.conversation import Conversation
from llm_runtime.prompts.registry import get_conv_template, load_model_plugins
from llm_runtime.prompts.template_rules import find_template_for_model_name

FALLBACK_TEMPLATE = "one_shot"


class BaseModelAdapter:
    """Subclass this, override what differs, and pass the class to `register_model_adapter`."""

    def match(self, model_path: str) -> bool:
        return True

    def get_default_conv_template(self, model_path: str) -> Conversation:
        return get_conv_template(FALLBACK_TEMPLATE)

    def load_tokenizer(self, model_path: str, from_pretrained_kwargs: dict[str, Any]) -> Any:
        """Load the transformers tokenizer from the local directory `model_path`."""
        from llm_runtime.families.tokenizer import load_tokenizer

        return load_tokenizer(Path(model_path), **from_pretrained_kwargs)


class BuiltInModelAdapter(BaseModelAdapter):
    """The adapter for all built-in families, which differ only in their template."""

    def match(self, model_path: str) -> bool:
        return find_template_for_model_name(model_path) is not None

    def get_default_conv_template(self, model_path: str) -> Conversation:
        return get_conv_template(find_template_for_model_name(model_path) or FALLBACK_TEMPLATE)


_ADAPTERS: list[BaseModelAdapter] = [BuiltInModelAdapter()]


def register_model_adapter[T: BaseModelAdapter](cls: type[T]) -> type[T]:
    """Register `cls`. Adapters are tried in registration order, before the built-in one."""
    _ADAPTERS.insert(-1, cls())
    return cls


class AdapterMatch(NamedTuple):
    adapter: BaseModelAdapter
    name: str
    reason: str

    def get_conversation(self) -> Conversation:
        return self.adapter.get_default_conv_template(self.name)


def match_adapter(model_id: str, fallback_names: Iterable[tuple[str, str]] = ()) -> AdapterMatch:
    """Find the adapter for `model_id`, or else for the first of `fallback_names` that has one.

    Each fallback is a pair of a description, for the log, and a name.
    """
    load_model_plugins()
    model_name = model_id.rstrip("/").rpartition("/")[2]
    for name_kind, name in [("the model id", model_name), *fallback_names]:
        for adapter in _ADAPTERS:
            for name_variant in (name, name.lower()):
                if adapter.match(name_variant):
                    reason = f"{type(adapter).__name__} matches {name_kind} {name}"
                    return AdapterMatch(adapter, name_variant, reason)
    return AdapterMatch(BaseModelAdapter(), model_id, f"no model adapter matches {model_id}")
