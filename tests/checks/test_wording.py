"""Figures whose plain names would mislead."""

from pytest_memprofile._data.profile import Phase
from pytest_memprofile._data.sizes import MiB
from tests.reports.samples import encoder, record


def started(*, keeps, peak=200, outside=0):
    phases = (
        Phase("load", 0, 100 * MiB, 100 * MiB),
        Phase("profile_run", 100 * MiB, peak * MiB, (100 + keeps) * MiB),
    )
    return encoder(weights=100 * MiB, phases=phases, places={}, outside_torch_bytes=outside * MiB)


def said(now, before):
    verdicts = record("t.py::test", now, against=[before]).verdicts
    return next(v.message for v in verdicts if v.check == "peak" and v.fails)


def test_buffers_below_zero_are_called_a_difference():
    assert "less what it frees" in said(started(keeps=-10), started(keeps=-40))
    assert "keeps take 40 MiB" in said(started(keeps=40), started(keeps=10))


def test_a_rise_outside_torch_says_what_may_be_there():
    assert "HCCL" in said(started(keeps=0, outside=400), started(keeps=0))
    assert "HCCL" not in said(started(keeps=0, peak=600), started(keeps=0))
