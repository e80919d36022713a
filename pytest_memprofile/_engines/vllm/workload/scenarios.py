"""Which requests an engine's limits call for, and how a maintainer would send them."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from pytest_memprofile._engines.vllm.workload import options

FILLER = 0  # the token that a dry run answers with, so that n-gram drafts find it in the prompt
LEAK_ROUNDS = 8
_SHORT = 16
_IMPORTS = {
    "SamplingParams(": "from vllm import SamplingParams",
    "StructuredOutputsParams(": "from vllm.sampling_params import StructuredOutputsParams",
    "Image.new(": "from PIL import Image",
    "np.full(": "import numpy as np",
    "torch.rand(": "import torch",
}
# A prompt of more steps than this begins near its end, as it would after a hit in the prefix cache.
_MOST_CHUNKS = 2
_MOST_CACHED_TOKENS = 2**21  # over all sequences at once; each million costs the host a second


@dataclass(frozen=True)
class Media:
    """Items of one modality and size, as many as one step's encoder takes."""

    modality: str
    size: str  # "largest", "smallest", or "ordinary" for the requests that show leaks
    tokens: int  # of one item
    per_prompt: int
    prompts: int
    placeholder: str = ""  # in a prompt's text
    code: str = ""  # makes an item, which differs with `n`


@dataclass(frozen=True, kw_only=True)
class Limits:
    step_tokens: int
    sequences: int
    context: int
    kv_cache_tokens: int | None  # None for a model with no cache
    logprobs: int = 0
    draft_tokens: int = 0
    adapters: int = 0
    cached_adapters: int = 0
    pooling_tasks: tuple[str, ...] = ()  # a model that has none generates
    media: tuple[Media, ...] = ()
    takes_embeddings: bool = False
    is_chunked: bool = True
    prefix_block: int | None = None  # the tokens in which the prefix cache hits, if there is one

    @property
    def first_task(self) -> str | None:
        return next(iter(self.pooling_tasks), None)


@dataclass(frozen=True)
class Prompts:
    """Requests that differ only in their first tokens."""

    count: int
    tokens: int
    answer: int = 1  # tokens that each must generate
    options: dict[str, Any] = field(default_factory=dict)
    computed: int = 0  # tokens at its start that are taken to be in the KV cache
    task: str | None = None
    media: Media | None = None
    adapters: int = 0
    as_embeddings: bool = False
    is_late: bool = False  # it arrives after the others' first step
    is_aborted: bool = False  # after its own first step
    adapters_on_disk: bool = False  # else they are made up in the workers


@dataclass(frozen=True)
class Plan:
    name: str
    prompts: tuple[Prompts, ...]
    is_skewed: bool = False  # its tokens all choose one rank's experts
    through_front_end: bool = False  # which reads the answers too; else it only checks the requests


def plans(limits: Limits) -> Iterator[Plan]:
    """The likeliest to end in an error come last."""
    for each in limits.pooling_tasks:
        yield from _pooling(limits, each)
    if not limits.pooling_tasks:
        yield from _generation(limits)
    task = limits.first_task
    if limits.adapters:
        spread = replace(_most(limits), adapters=limits.adapters, task=task)
        yield Plan("every LoRA slot", (spread, replace(_longest(limits), adapters=1, task=task)))
    for media in (each for each in limits.media if each.size != "ordinary"):
        prompts = Prompts(media.prompts, media.tokens * media.per_prompt, media=media, task=task)
        most = "the largest" if media.size == "largest" else "the most"
        yield Plan(f"{most} {media.modality} inputs", (prompts,))
    few = replace(_most(limits), count=min(limits.sequences, 4), task=task)
    if count := limits.cached_adapters:
        loaded = replace(few, count=count, answer=1, adapters=count, adapters_on_disk=True)
        yield Plan("adapters from files", (loaded,))
    yield Plan("aborts", (replace(few, is_aborted=True),))
    if not limits.pooling_tasks:
        yield from _request_options(limits)


def skewed_plan(limits: Limits) -> Plan:
    task = limits.first_task
    prompts = tuple(replace(each, task=task) for each in _full_step(limits))
    return Plan("a full step that is routed to one rank", prompts, is_skewed=True)


def first_plan(limits: Limits) -> Plan:
    """Leaves the engine in one state, whatever the tests sent last."""
    tokens = min(_SHORT, _room(limits))
    return Plan("hello", (Prompts(1, tokens, task=limits.first_task),))


def leak_round(limits: Limits, number: int, *, scores: bool = True) -> Plan:
    """No two requests have the same tokens, seed or schema, and few one length.

    The last fills the step, and is aborted. `scores` has it ask for its prompt's logprobs.
    """
    task, serial = limits.first_task, 2 * number
    longest = min(_room(limits), limits.step_tokens)
    # Each round has as many tokens, or a buffer that lasts until the next step would seem to grow.
    lengths = _SHORT + 1 + (number if task else 2 * number), _SHORT - number
    first, second = (Prompts(1, min(tokens, longest), task=task) for tokens in lengths)
    last = Prompts(1, longest, _answer(limits), task=task, is_aborted=True)
    if task is None:
        first = replace(first, options=options.distinct(serial) | options.structured(serial + 1))
        second = replace(second, options=options.distinct(serial + 1) | {"n": 2})
        last = replace(last, options=options.scored_as_numbers(limits.logprobs) if scores else {})
    if limits.media:
        one = min(limits.media, key=lambda each: (each.size != "ordinary", each.tokens))
        one = replace(one, per_prompt=1, prompts=1)
        first, second = (replace(each, tokens=one.tokens, media=one) for each in (first, second))
    return Plan("distinct requests", (first, second, last), through_front_end=True)


def _generation(limits: Limits) -> Iterator[Plan]:
    most, longest = _most(limits), _longest(limits)
    yield Plan("a full step", _full_step(limits))
    yield Plan("the most sequences", (most,))
    yield Plan("the longest context", (longest,))
    if most.count > 1:
        short = replace(most, count=most.count - 1, tokens=1)
        rest = max(limits.step_tokens - short.count * (1 + limits.draft_tokens), 1)
        late = replace(_with_last(longest, limits, rest), answer=1, is_late=True)
        yield Plan("a mixed step", (short, late))
        yield from _many_long_contexts(limits, most)
    if limits.takes_embeddings:
        embedded = (replace(prompts, as_embeddings=True) for prompts in _full_step(limits))
        yield Plan("prompt embeddings", tuple(embedded))


def _many_long_contexts(limits: Limits, most: Prompts) -> Iterator[Plan]:
    # A power of two, so that the requests stay the same when the cache gains or loses a little.
    cached = 2 ** (min(limits.kv_cache_tokens or 1, _MOST_CACHED_TOKENS).bit_length() - 1)
    # Only hits in the prefix cache have so many prefill at once. Without it, they only decode.
    new, block = (most.tokens, limits.prefix_block) if limits.prefix_block else (1, 1)
    computed = (min(cached // most.count - most.answer, _room(limits)) - new) // block * block
    if limits.is_chunked and computed > 0:
        yield Plan("many long contexts", (replace(most, tokens=computed + new, computed=computed),))


def _request_options(limits: Limits) -> Iterator[Plan]:
    most, longest = replace(_most(limits), tokens=1), _longest(limits)
    longest = _with_last(longest, limits, _SHORT)
    batch = [replace(longest, options=options.sampling(limits.logprobs, lists=True))]
    if most.count > 1:  # a batch that has both kinds is sampled both ways
        batch.append(replace(most, count=1, options=options.greedy()))
    if most.count > 2:
        batch.append(replace(most, count=most.count - 2, options=options.sampling(limits.logprobs)))
    yield Plan("every sampling option", tuple(batch))
    yield Plan("structured outputs", (replace(most, answer=1, options=options.structured()),))
    if limits.logprobs:
        scored = (
            replace(prompts, options=options.scoring(limits.logprobs, prompts.tokens))
            for prompts in _full_step(limits)
        )
        yield Plan("prompt logprobs", tuple(scored))


def _pooling(limits: Limits, task: str) -> Iterator[Plan]:
    """A prompt is run whole, since a pooler may keep every chunk's hidden states."""
    longest = Prompts(1, _room(limits))
    for name, batch in (
        ("a full step", _full_step(limits)),
        ("the most sequences", (_most(limits),)),
        ("the longest context", (longest,)),
    ):
        yield Plan(f"{name} to {task}", tuple(replace(prompts, task=task) for prompts in batch))


def _answer(limits: Limits) -> int:
    """Enough for one step of decode, with every draft token."""
    return 0 if limits.pooling_tasks else min(2 + limits.draft_tokens, limits.context - 1)


def _room(limits: Limits) -> int:
    """Without chunked prefill, vLLM accepts a prompt that fits in no step, and never runs it."""
    room = limits.context - _answer(limits)
    return room if limits.is_chunked else min(room, limits.step_tokens)


def _full_step(limits: Limits) -> tuple[Prompts, ...]:
    """In as few prompts as the context allows."""
    tokens = min(limits.step_tokens, _room(limits))
    whole, rest = divmod(min(limits.step_tokens, tokens * limits.sequences), tokens)
    return (Prompts(whole, tokens), *([Prompts(1, rest)] if rest else []))


def _most(limits: Limits) -> Prompts:
    count = min(limits.sequences, limits.step_tokens)
    return Prompts(count, min(limits.step_tokens // count, _room(limits)), _answer(limits))


def _longest(limits: Limits) -> Prompts:
    whole = Prompts(1, _room(limits), _answer(limits))
    return _with_last(whole, limits, _MOST_CHUNKS * limits.step_tokens)


def _with_last(prompts: Prompts, limits: Limits, tokens: int) -> Prompts:
    can_skip = limits.is_chunked and not limits.pooling_tasks
    return replace(prompts, computed=max(prompts.tokens - tokens, 0) if can_skip else 0)


def as_code(plan: Plan) -> str:
    """For an engine named `llm`."""
    lines = ["prompts, params = [], []"]
    for each in plan.prompts:
        body = [f"prompts.append({_prompt_code(each)})"]
        if each.task is None:
            given = {"max_tokens": each.answer, "ignore_eos": True, **each.options}
            body.append(f"params.append(SamplingParams({options.as_code(given)}))")
        loop = [f"for _ in range({each.count}):", *(f"    {line}" for line in body)]
        lines += loop if each.count > 1 else body
    first, more = plan.prompts[0], ""
    if first.adapters:
        lines.insert(0, f"adapters = [...]  # {first.adapters} LoRARequests of the highest rank")
        more = ", lora_request=[adapters[i % len(adapters)] for i in range(len(prompts))]"
    if len(plan.prompts) + first.count > 2 and any(each.computed for each in plan.prompts):
        cut = plan.prompts[-1].computed or first.computed
        starts = f'[{{"prompt_token_ids": p["prompt_token_ids"][:{cut + 1}]}} for p in prompts]'
        lines.append(
            f"llm.generate({starts}, SamplingParams(max_tokens=1))  # fills the prefix cache"
        )
    if first.task:
        lines.append(f"llm.encode(prompts, pooling_task={first.task!r}{more})")
    else:
        lines.append(f"llm.generate(prompts, params{more})")
    if first.is_aborted:
        lines[-1] += "  # and abort them after one step"
    code = "\n".join(lines)
    return "\n".join([*(line for name, line in _IMPORTS.items() if name in code), code])


def _prompt_code(prompts: Prompts) -> str:
    if media := prompts.media:
        first = f"len(prompts) * {media.per_prompt}"
        items = f"[{media.code} for n in range({first}, {first} + {media.per_prompt})]"
        data = f'"multi_modal_data": {{"{media.modality}": {items}}}'
        return f'{{"prompt": {media.placeholder!r} * {media.per_prompt}, {data}}}'
    if prompts.as_embeddings:
        return (
            f'{{"prompt_embeds": torch.rand({prompts.tokens}, llm.model_config.get_hidden_size())}}'
        )
    return f'{{"prompt_token_ids": [len(prompts)] + [{FILLER}] * {prompts.tokens - 1}}}'
