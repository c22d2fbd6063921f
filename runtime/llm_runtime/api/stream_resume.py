"""Resumes a stream that another replica started.

`llm_core.contracts.stream_resume` describes the protocol.
"""

import hashlib
from collections.abc import Sequence

import msgspec

from llm_core.contracts.stream_resume import ChoiceProgress, ResumeState, parse_checkpoint_entries
from llm_core.errors import CannotResumeError, RequestError
from llm_runtime.engines.interface import EngineOutput, EngineRequest, TokenLogprobs
from llm_runtime.model.served_model import ServedModel
from llm_runtime.output_processing.processor import OutputDelta, OutputProcessor

_RESUME_PARAM = "stream_options.resume"


def compute_resume_digest(model: ServedModel, requests: Sequence[EngineRequest]) -> str:
    """Hash the model and the request, which must match for another replica to resume the stream."""
    digest = hashlib.sha256()
    for request in requests:
        if adapter := request.adapter:  # replicas may mount it at different paths
            adapter = msgspec.structs.replace(adapter, path="")
        # Includes the prompt's tokens, since a template may render the current date. The encoding
        # of a struct, unlike that of a dict, would depend on how many unset fields it has.
        request_fields = msgspec.to_builtins(
            msgspec.structs.replace(request, adapter=adapter), builtin_types=(bytes,)
        )
        digest.update(msgspec.msgpack.encode([model.fingerprint, request_fields]))
    return digest.hexdigest()[:32]


def resume_generation(
    model: ServedModel,
    resume: ResumeState,
    digest: str | None,
    requests: Sequence[EngineRequest],
    processors: Sequence[OutputProcessor],
) -> dict[int, OutputDelta]:
    """Restore each choice's generated tokens, and return the deltas that the client has."""
    if digest is None or digest != resume.metadata.resume_digest:
        message = (
            "this replica's model, settings or prompt differ from those that started the stream"
        )
        raise CannotResumeError(message, param=_RESUME_PARAM)
    try:
        choices = parse_checkpoint_entries(resume.token_ids, len(requests))
    except IndexError:
        message = f"{_RESUME_PARAM} has an entry for a choice that the request lacks"
        raise RequestError(message, param=_RESUME_PARAM) from None
    if all(choice.is_finished for choice in choices):
        raise _build_finished_error()
    return {
        index: _restore_choice(model, choice, requests[index], processors[index])
        for index, choice in enumerate(choices)
        if choice.token_ids or choice.is_finished
    }


def _restore_choice(
    model: ServedModel, choice: ChoiceProgress, request: EngineRequest, processor: OutputProcessor
) -> OutputDelta:
    sampling, token_ids = request.sampling, choice.token_ids
    assert sampling
    max_token_count = sampling.max_tokens if choice.is_finished else sampling.max_tokens - 1
    if len(token_ids) > max_token_count:
        raise RequestError(
            f"{_RESUME_PARAM} has {len(token_ids)} tokens; "
            f"it must have fewer than max_tokens, which is {sampling.max_tokens}",
            param=_RESUME_PARAM,
        )
    if token_ids:
        model.validate_token_ids(token_ids, _RESUME_PARAM)
    # Restores the parser's state, and the buffered part of a character or of a stop string.
    output = EngineOutput(0, token_ids, "length" if choice.is_finished else None)
    if sampling.logprobs is not None:  # placeholders, to find whether any were still buffered
        output.logprobs = [TokenLogprobs(0.0, [])] * len(token_ids)
    delta = processor.feed(output)
    if processor.has_unsent_logprobs:
        message = "the logprobs of the last tokens were lost with the previous replica"
        raise CannotResumeError(message, param=_RESUME_PARAM)
    has_stop_token = not set(sampling.stop_token_ids).isdisjoint(token_ids)
    if not choice.is_finished and (processor.is_finished or has_stop_token):
        raise _build_finished_error()
    request.resumed_token_ids = token_ids
    # The prompt's logprobs were sent with the first token.
    request.sampling = msgspec.structs.replace(sampling, score_prompt=False)
    return delta


def _build_finished_error() -> RequestError:
    return RequestError(f"{_RESUME_PARAM} contains a finished completion", param=_RESUME_PARAM)
