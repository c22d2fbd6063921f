"""The task that a model performs, and the routes that serve each task."""

from typing import Literal

from llm_core.errors import RequestError
from llm_core.openai import protocol

type Task = Literal["generate", "embed", "rerank", "transcribe"]

PATHS_BY_TASK: dict[Task, tuple[str, ...]] = {
    "generate": (protocol.CHAT_PATH, protocol.COMPLETIONS_PATH),
    "embed": (protocol.EMBEDDINGS_PATH,),
    "rerank": (*protocol.RERANK_PATHS, *protocol.SCORE_PATHS),
    "transcribe": (protocol.TRANSCRIPTIONS_PATH,),
}


def build_wrong_task_error(name: str, model_task: Task, requested_task: Task) -> RequestError:
    paths = ", ".join(PATHS_BY_TASK[model_task])
    message = f"{name} cannot {requested_task}; use {paths}"
    return RequestError(message, param="model", code="wrong_task")
