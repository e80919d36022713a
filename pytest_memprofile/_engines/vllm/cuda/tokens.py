"""Writes what the sampler's kernels would have, where the engine reads it back.

Each step gives one token: the first that the request's grammar allows, or else token 0. Every draft
is rejected. No device memory is allocated here.
"""

from typing import TYPE_CHECKING, Any

from pytest_memprofile._patching import Function, wrapping

if TYPE_CHECKING:
    import numpy as np

_V1, _V2 = "vllm.v1.worker.gpu_model_runner", "vllm.v1.worker.gpu.model_runner"
_REJECTED = -1
_GRAMMARS = "_memprofile_grammars"


@wrapping(_V2, "GPUModelRunner.sample")
def _sample(sample: Function, runner: Any, hidden: Any, batch: Any, grammars: Any) -> Any:
    import numpy as np

    output, sampled, rejected = result = sample(runner, hidden, batch, grammars)
    logits = np.diff(batch.cu_num_logits_np)
    reached = batch.num_computed_prefill_tokens_np + batch.num_scheduled_tokens
    is_sampled = reached >= batch.prefill_len_np
    _write(sampled, is_sampled)
    _write(rejected, is_sampled * (logits - 1))
    _write_tokens(output, _first_allowed(batch.req_ids, logits, grammars))
    return result


@wrapping(_V1, "GPUModelRunner.sample_tokens", "<0.34")
def _note_grammars(sample_tokens: Function, runner: Any, grammar_output: Any) -> Any:
    setattr(runner, _GRAMMARS, grammar_output)
    return sample_tokens(runner, grammar_output)


@wrapping(_V1, "GPUModelRunner._sample", "<0.34")
def _sample_in_v1(sample: Function, runner: Any, logits: Any, speculation: Any) -> Any:
    import numpy as np

    output, names = sample(runner, logits, speculation), runner.input_batch.req_ids
    drafts = np.array(speculation.num_draft_tokens if speculation else [0] * len(names))
    _write_tokens(output, _first_allowed(names, drafts + 1, vars(runner).pop(_GRAMMARS, None)))
    return output


def _first_allowed(requests: list[str], logits: "np.ndarray", grammars: Any) -> "np.ndarray":
    """A grammar has a row of bits for each of its request's logits, or as many as any has."""
    import numpy as np

    tokens = np.zeros(len(requests), dtype=np.int64)
    if not (grammars and grammars.structured_output_request_ids):
        return tokens
    places = {name: place for place, name in enumerate(requests)}
    own = [places[name] for name in grammars.structured_output_request_ids]
    rows, masks = logits[own], grammars.grammar_bitmask
    if rows.sum() != len(masks):
        rows = np.full(len(own), len(masks) // len(own))
    for place, row in zip(own, rows.cumsum() - rows, strict=True):
        tokens[place] = np.unpackbits(masks[row].view(np.uint8), bitorder="little").argmax()
    return tokens


def _write_tokens(output: Any, tokens: "np.ndarray") -> None:
    _write(output.sampled_token_ids, _REJECTED)
    _write(output.sampled_token_ids[:, 0], tokens)
    if scores := output.logprobs_tensors:
        _write_scores(scores)
        if len(scores.logprob_token_ids) == len(tokens):
            _write(scores.logprob_token_ids[:, 0], tokens)


def _write_scores(scores: Any) -> None:
    """The front end looks each token up in the vocabulary."""
    import numpy as np

    _write(scores.logprob_token_ids, np.arange(scores.logprob_token_ids.shape[-1]))
    _write(scores.logprobs, 0)
    _write(scores.selected_token_ranks, 1)


def _write(tensor: Any, values: Any) -> None:
    import torch

    from pytest_memprofile._simulation.host_view import on_host

    on_host(tensor).copy_(torch.as_tensor(values, device="cpu"))


def _scoring_prompts(score: Function, /, *args: Any, **kwargs: Any) -> Any:
    scores = score(*args, **kwargs)
    for each in filter(None, scores.values()):
        _write_scores(each)
    return scores


PATCHES = (
    _sample,
    _note_grammars,
    _sample_in_v1,
    wrapping(
        "vllm.v1.worker.gpu.sample.prompt_logprob", "PromptLogprobsWorker.compute_prompt_logprobs"
    )(_scoring_prompts),
    wrapping(_V1, "GPUModelRunner._get_prompt_logprobs_dict", "<0.34")(_scoring_prompts),
)
