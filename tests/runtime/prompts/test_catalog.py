"""The built-in templates and model names against FastChat's recorded output and its errata."""

import re

import pytest

from llm_runtime.prompts import get_conv_template
from llm_runtime.prompts.model_adapters import match_adapter
from llm_runtime.prompts.registry import list_template_names
from tests.support.oracles import load_oracle

RECORDED_PROMPTS = load_oracle("fastchat_prompts")
RECORDED_MATCHES = load_oracle("fastchat_model_matching")


def build_system_wrapper(before, after):
    return lambda prompt, system, turns: prompt.replace(system, before + system + after)


def correct_deepseek_coder(prompt, system, turns):
    if system:
        prompt = system + prompt[prompt.index("\n### Instruction:") :]
    for completion in turns[1::2]:
        prompt = prompt.replace(f"{completion}\n", f"{completion}\n<|EOT|>\n")
    return prompt


def build_labelled_renderer(system_format, user, assistant, end):
    def render(prompt, system, turns):
        body = "".join((user, assistant)[i % 2] + text + end for i, text in enumerate(turns))
        return (system and system_format.format(system)) + body + assistant

    return render


def correct_cllm(prompt, system, turns):
    return prompt.replace("USER: ", f"USER: {turns[0]} ASSISTANT: {turns[1]}</s>USER: ")


# Each function corrects a recorded prompt as described in the oracle's notes.
CORRECTIONS = {
    **dict.fromkeys(
        ["dolly_v2", "rwkv", "phoenix", "ReaLM-7b-v1", "falcon", "internlm-chat", "aquila-legacy"],
        build_system_wrapper("", "\n\n"),
    ),
    "baize": build_system_wrapper("", "\n"),
    "Yi-34b-chat": build_system_wrapper("<|im_start|>system\n", ""),
    "phind": build_system_wrapper("### System Prompt\n", ""),
    "deepseek-chat": build_system_wrapper("<｜begin▁of▁sentence｜>", "\n\n"),
    "deepseek-coder": correct_deepseek_coder,
    "starchat": lambda prompt, system, turns: prompt.replace("<system>", "<|system|>"),
    "llama2-chinese": build_labelled_renderer(
        "<s>{}</s>\n", "<s>Human: ", "<s>Assistant: ", "\n</s>"
    ),
    "solar": build_labelled_renderer(
        "### System:\n{}\n\n", "### User:\n", "### Assistant:\n", "\n\n"
    ),
    "yuan2": lambda prompt, system, turns: prompt.replace("Germa<sep>", "German<sep>"),
    "yuan": lambda prompt, system, turns: f"{system}\n{prompt}",
    "cllm": correct_cllm,
    "gemma": lambda prompt, system, turns: prompt.replace("user\n", f"user\n{system}\n\n", 1),
}


@pytest.mark.parametrize("name", RECORDED_PROMPTS["templates"])
def test_template_renders_recorded_prompts_exactly(name):
    recorded = RECORDED_PROMPTS["templates"][name]
    affected = re.findall(r"\w+", recorded.get("notes", "").partition("Affected prompts:")[2])
    for case, messages in RECORDED_PROMPTS["conversations"].items():
        expected = recorded["prompts"][case]
        if case in affected:
            system = "".join(m["content"] for m in messages if m["role"] == "system")
            turns = [m["content"] for m in messages if m["role"] != "system"]
            expected = CORRECTIONS[name](expected, system, turns)
        assert get_conv_template(name).render(messages) == expected, case


@pytest.mark.parametrize("name", RECORDED_PROMPTS["templates"])
def test_template_has_recorded_stop_strings_and_token_ids(name):
    recorded, template = RECORDED_PROMPTS["templates"][name], get_conv_template(name)
    assert template.stop_str == ("<|end_of_turn|>" if name == "open-orca" else recorded["stop_str"])
    assert (template.stop_token_ids or []) == (recorded["stop_token_ids"] or [])


def test_catalog_contains_recorded_templates_plus_generate_and_shennong():
    assert set(list_template_names()) == {
        *RECORDED_PROMPTS["templates"],
        "generate",
        "shennong_chat",
    }


@pytest.mark.parametrize("model_id", RECORDED_MATCHES["models"])
def test_match_adapter_selects_recorded_template_ignoring_case(model_id):
    expected = RECORDED_MATCHES["models"][model_id]
    if note := RECORDED_MATCHES["notes"].get(model_id):
        expected = note.rpartition("Right: ")[2].removesuffix(".")
    for variant in (model_id, model_id.lower(), model_id.upper()):
        assert match_adapter(variant).get_conversation().name == expected
