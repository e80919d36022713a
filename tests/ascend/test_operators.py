"""Each operator's plain-torch form gives what an independent formula gives."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from pytest_memprofile._simulation.ascend.operators import attention, layers, rotary

HEADS, KV_HEADS, SIZE, PAGE = 4, 2, 16, 8


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_norms():
    x, residual, gamma = torch.randn(5, 32), torch.randn(5, 32), torch.randn(32)
    normed, scale = layers.npu_rms_norm(x, gamma, 1e-5)
    assert_close(normed, functional.rms_norm(x, [32], gamma, 1e-5))
    assert (scale.shape, scale.dtype) == ((5, 1), torch.float32)
    normed, _, total = layers.npu_add_rms_norm(x, residual, gamma, 1e-5)
    assert_close(total, x + residual)
    assert_close(normed, functional.rms_norm(total, [32], gamma, 1e-5))
    normed, _ = layers.npu_gemma_rms_norm(x, gamma, 1e-5)
    assert_close(normed, functional.rms_norm(x, [32], 1 + gamma, 1e-5))


def test_integers_are_counted():
    assert layers.histc(torch.tensor([[0, 3], [3, 1]]), 4, 0, 4).tolist() == [1, 1, 0, 2]


def test_activations():
    x = torch.randn(5, 32)
    assert_close(layers.npu_swiglu(x), x[:, :16] * x[:, :16].sigmoid() * x[:, 16:])
    assert_close(layers.npu_fast_gelu(x), functional.gelu(x), atol=0.03, rtol=0)


@pytest.mark.parametrize(
    ("p", "k", "kept"),
    [(None, 3, [0, 1, 3]), (0.65, None, [1, 3]), (0.5, 2, [1]), (0.0, None, [1])],
)
def test_top_k_then_top_p(p, k, kept):
    logits = torch.tensor([[0.2, 0.4, 0.1, 0.3]]).log()
    p, k = (None if limit is None else torch.tensor([limit]) for limit in (p, k))
    filtered = layers.npu_top_k_top_p(logits, p, k)[0]
    assert filtered.isfinite().nonzero().flatten().tolist() == kept
    assert_close(filtered[kept], logits[0, kept])


def rotated(x, angles, neox=True):
    """As a product of complex numbers. x is [tokens, heads * SIZE]."""
    heads = x.view(len(x), -1, SIZE)
    pairs = heads.chunk(2, -1) if neox else (heads[..., ::2], heads[..., 1::2])
    turned = torch.complex(*pairs) * torch.polar(torch.ones(()), angles[:, None])
    parts = (turned.real, turned.imag)
    return (torch.cat(parts, -1) if neox else torch.stack(parts, -1)).view(x.shape)


@pytest.fixture
def rope():
    angles = torch.rand(20, SIZE // 2) * 6
    cache = torch.cat((angles.cos(), angles.sin()), -1)
    return angles, cache, torch.randn(3, HEADS * SIZE), torch.randn(3, KV_HEADS * SIZE)


@pytest.mark.parametrize("neox", [True, False])
def test_rotary_embedding_works_in_place(rope, neox):
    angles, cache, query, key = rope
    positions = torch.tensor([7, 0, 19])
    expected = [rotated(x, angles[positions], neox) for x in (query, key)]
    rotary._npu_rotary_embedding(positions, query, key, SIZE, cache, neox)
    assert_close([query, key], expected)


def test_mrope_takes_each_section_from_its_own_axis(rope):
    angles, cache, query, key = rope
    time, height, width = positions = torch.randint(20, (3, 3))
    mixed = torch.cat((angles[time, :2], angles[height, 2:5], angles[width, 5:]), -1)
    result = rotary.npu_mrope(positions, query, key, cache, SIZE, mrope_section=[2, 3, 3])
    assert_close(result, [rotated(query, mixed), rotated(key, mixed)])
    result = rotary.npu_mrope(time, query, key, cache, SIZE, mrope_section=[0, 0, 0])
    assert_close(result[0], rotated(query, angles[time]))


def test_rotations_by_given_cosines(rope):
    angles, _, query, key = rope
    expected = [rotated(x, angles[:3]).view(1, 3, -1, SIZE) for x in (query, key)]
    query, key = (x.view(1, 3, -1, SIZE) for x in (query, key))
    both = angles[:3].repeat(1, 2).view(1, 3, 1, SIZE)
    assert_close(rotary.npu_rotary_mul(query, both.cos(), both.sin()), expected[0])
    rotary.npu_apply_rotary_pos_emb(query, key, both.cos(), both.sin())
    assert_close([query, key], expected)


def attended(query, key, value, causal=True, back=None):
    key, value = (x.repeat_interleave(HEADS // KV_HEADS, 1) for x in (key, value))
    visible = torch.ones(len(key), len(key), dtype=torch.bool)
    visible = visible.tril() if causal else visible
    visible = visible if back is None else visible.triu(-back)
    scores = torch.einsum("qhd,khd->hqk", query, key) * 0.25
    return torch.einsum("hqk,khd->qhd", scores.where(visible, -torch.inf).softmax(-1), value)


@pytest.fixture
def batch():
    """Two sequences, of 11 and 4 tokens."""
    return [torch.randn(15, heads, SIZE) for heads in (HEADS, KV_HEADS, KV_HEADS)]


def each_attended(batch, **options):
    spans = (slice(0, 11), slice(11, 15))
    return torch.cat([attended(*(x[span] for x in batch), **options) for span in spans])


def fused_attention(*tensors, **options):
    lengths = {"actual_seq_lengths": [11, 15], "actual_seq_lengths_kv": [11, 15]}
    options = {"input_layout": "TND", "scale": 0.25, **lengths, **options}
    return attention.npu_fused_infer_attention_score(*tensors, **options)


def test_packed_attention(batch):
    assert_close(fused_attention(*batch), each_attended(batch, causal=False))
    assert_close(fused_attention(*batch, sparse_mode=3), each_attended(batch))
    banded = fused_attention(*batch, sparse_mode=4, pre_tokens=2, next_tokens=0)
    assert_close(banded, each_attended(batch, back=2))

    out, lengths = torch.empty_like(batch[0]), torch.tensor([11, 4])
    attention._npu_flash_attention_v3(*batch, None, lengths, 0.25, HEADS, KV_HEADS, out=out)
    assert_close(out, each_attended(batch))
    attention._npu_flash_attention_unpad_v2(*batch, lengths, 0.25, HEADS, KV_HEADS, out=out)
    assert_close(out, each_attended(batch, causal=False))


@pytest.mark.parametrize(
    ("chip", "page"),
    [("Ascend910B3", (PAGE, KV_HEADS, SIZE)), ("Ascend310P3", (KV_HEADS * SIZE // 16, PAGE, 16))],
)
def test_paged_attention_reads_what_was_cached(batch, monkeypatch, chip, page):
    monkeypatch.setattr(attention, "_chip_name", lambda: chip)
    query, key, value = batch
    table, lengths = torch.tensor([[3, 1], [2, 0]]), torch.tensor([11, 4])
    slots = torch.tensor([*range(24, 32), 8, 9, 10, 16, 17, 18, 19])
    caches = torch.zeros(4, *page), torch.zeros(4, *page)
    attention._npu_reshape_and_cache(key, value, *caches, slots)
    expected = each_attended(batch)

    last, out = [10, 14], torch.empty(2, HEADS, SIZE)
    attention._npu_paged_attention(query[last], *caches, KV_HEADS, HEADS, 0.25, table, lengths, out)
    assert_close(out, expected[last])

    chunk, out = [8, 9, 10, 14], torch.empty(4, HEADS, SIZE)
    sizes = (torch.tensor([3, 1]), KV_HEADS, HEADS, 0.25)
    attention._npu_paged_attention_splitfuse_v2(
        query[chunk], *caches, table, lengths, None, *sizes, out=out
    )
    assert_close(out, expected[chunk])
    paged = {"block_table": table, "actual_seq_lengths": [3, 4], "actual_seq_lengths_kv": [11, 4]}
    assert_close(fused_attention(query[chunk], *caches, sparse_mode=3, **paged), expected[chunk])


@pytest.mark.parametrize(
    "option", [{"input_layout": "BSH"}, {"sparse_mode": 1}, {"antiquant_scale": torch.ones(1)}]
)
def test_an_option_with_no_plain_form_is_named(batch, option):
    with pytest.raises(NotImplementedError, match=f"no plain form with {next(iter(option))}"):
        fused_attention(*batch, **option)
