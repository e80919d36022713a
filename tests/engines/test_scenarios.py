"""The requests that the workload plans, for any limits that an engine may have."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_memprofile._engines.vllm import routing
from pytest_memprofile._engines.vllm.workload import scenarios
from pytest_memprofile._engines.vllm.workload.scenarios import Limits

seeded = settings(derandomize=True, max_examples=100, deadline=None, database=None)


@st.composite
def any_limits(draw):
    sequences, context = draw(st.integers(1, 64)), draw(st.integers(16, 5000))
    is_chunked = draw(st.booleans())
    return Limits(
        step_tokens=draw(st.integers(sequences, 2000)),
        sequences=sequences,
        context=context,
        kv_cache_tokens=draw(st.integers(context, 10**7)),
        logprobs=draw(st.sampled_from([0, 20])),
        draft_tokens=draw(st.integers(0, 5)),
        is_chunked=is_chunked,
        prefix_block=draw(st.sampled_from([None, 16, 128])),
    )


@seeded
@given(any_limits())
def test_every_request_is_one_that_the_engine_admits(limits):
    rounds = (scenarios.leak_round(limits, number) for number in range(scenarios.LEAK_ROUNDS))
    for plan in (*scenarios.plans(limits), *rounds):
        for prompts in plan.prompts:
            assert 0 <= prompts.computed < prompts.tokens, plan.name
            assert 1 <= prompts.answer <= limits.context - prompts.tokens, plan.name
            assert limits.is_chunked or not prompts.computed
            assert limits.is_chunked or prompts.tokens <= limits.step_tokens


@seeded
@given(any_limits())
def test_each_limit_is_reached(limits):
    plans = {plan.name: plan.prompts for plan in scenarios.plans(limits)}
    (longest,), (most,) = plans["the longest context"], plans["the most sequences"]
    room = limits.context - longest.answer
    assert longest.tokens == (room if limits.is_chunked else min(room, limits.step_tokens))
    assert most.count == limits.sequences
    assert most.answer >= 2 + limits.draft_tokens
    step = sum(prompts.count * prompts.tokens for prompts in plans["a full step"])
    assert step == min(limits.step_tokens, longest.tokens * limits.sequences)


def test_a_little_more_kv_cache_changes_no_request():
    def plans(tokens):
        limits = Limits(step_tokens=2048, sequences=16, context=65536, kv_cache_tokens=tokens)
        return list(scenarios.plans(limits))

    assert plans(400_000) == plans(410_000) != plans(800_000)


def test_the_code_in_a_failure_sends_the_planned_requests():
    limits = Limits(step_tokens=64, sequences=4, context=100, kv_cache_tokens=4096, logprobs=20)
    for plan in scenarios.plans(limits):
        calls = []
        llm = SimpleNamespace(generate=lambda *both, calls=calls: calls.append(both))
        names = {"llm": llm, "SamplingParams": dict, "StructuredOutputsParams": lambda json: json}
        lines = scenarios.as_code(plan).splitlines()
        imported = [line.split()[-1] for line in lines if line.startswith("from ")]
        body = "\n".join(lines[len(imported) :])
        exec(body, {name: names[name] for name in ("llm", *imported)})
        sent = zip(*calls[-1], strict=True)
        planned = [
            (each.tokens, {"max_tokens": each.answer, "ignore_eos": True, **each.options})
            for each in plan.prompts
            for _ in range(each.count)
        ]
        assert [(len(prompt["prompt_token_ids"]), params) for prompt, params in sent] == planned


def test_the_rounds_that_show_leaks_have_new_lengths_and_one_total():
    limits = Limits(step_tokens=2048, sequences=16, context=4096, kv_cache_tokens=4096)
    rounds = [scenarios.leak_round(limits, n).prompts for n in range(scenarios.LEAK_ROUNDS)]
    assert len({sum(p.tokens * p.options.get("n", 1) for p in each) for each in rounds}) == 1
    assert len({prompts.tokens for each in rounds for prompts in each[:2]}) == 2 * len(rounds)


@pytest.mark.parametrize(("is_skewed", "by_rank"), [(False, [8, 8, 8, 8]), (True, [24, 8, 0, 0])])
def test_routing_is_even_or_as_skewed_as_distinct_choices_allow(monkeypatch, is_skewed, by_rank):
    monkeypatch.setattr(routing, "has_chosen", False)
    with routing.skewed(is_skewed):
        chosen = routing.experts_for(torch.Size([8, 4]), ranks=4, experts_of_a_rank=3)
    assert (chosen // 3).flatten().bincount(minlength=4).tolist() == by_rank
    assert all(len(set(row)) == 4 for row in chosen.tolist())
