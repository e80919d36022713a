"""Holds the meters against a plain list of who allocated what, under seeded random work."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytest_memprofile._meters.cpu import CpuMeter
from tests.meters.rigs import charged

OWNERS = 3


class Model:
    def __init__(self):
        self.live = []  # (owner, tensor); None is no owner
        self.peaks = [0] * OWNERS

    def held(self, owner):
        return sum(tensor.nbytes for whose, tensor in self.live if whose == owner)

    def add(self, owner, tensor):
        self.live.append((owner, tensor))
        if owner is not None:
            self.peaks[owner] = max(self.peaks[owner], self.held(owner))

    def take_peak(self, owner):
        peak, self.peaks[owner] = self.peaks[owner], self.held(owner)
        return peak


@pytest.mark.parametrize("frees_for_others", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_owners_taking_turns(rig, seed, frees_for_others):
    choose, model = random.Random(seed), Model()
    accounts = [rig.account() for _ in range(OWNERS)]
    sizes = iter(choose.sample(range(1, 50_000), 2000))  # unlike sizes tell reused addresses apart
    exact_peaks = not frees_for_others or isinstance(rig.meter, CpuMeter)
    running = []
    with ThreadPoolExecutor(1) as helper:
        for _ in range(400):
            owner = running[-1] if running else None
            step, asked = choose.random(), choose.randrange(OWNERS)
            if step < 0.1:
                running.append(asked)
                accounts[asked].enter()
            elif step < 0.25 and running:
                accounts[running.pop()].exit()
            elif step < 0.5:
                model.add(owner, rig.allocate(next(sizes)))
            elif step < 0.55:
                made = []
                helper.submit(lambda into: into.append(rig.allocate(next(sizes))), made).result()
                model.add(owner, made.pop())
            elif step < 0.85:
                anyones = frees_for_others or owner is None
                places = [at for at, live in enumerate(model.live) if anyones or live[0] == owner]
                if places:
                    del model.live[choose.choice(places)]
            elif step < 0.88:
                rig.engine_reset(0)
            else:
                assert accounts[asked].usage().requested == model.held(asked)
                peak, true_peak = accounts[asked].take_peak(), model.take_peak(asked)
                assert peak == true_peak if exact_peaks else model.held(asked) <= peak <= true_peak
    while running:
        accounts[running.pop()].exit()
    for owner, account in enumerate(accounts):
        owned = {(t.data_ptr(), t.nbytes) for whose, t in model.live if whose == owner}
        assert {(block.address, block.size) for block in account.blocks()} == owned


@pytest.mark.parametrize("seed", range(4))
def test_one_owner_among_rare_strangers(stand_in, seed):
    """Long enough runs of turns for the meter to stop taking a snapshot after each."""
    choose, model = random.Random(seed), Model()
    account = stand_in.account()
    for _ in range(300):
        with charged(account):
            for _ in range(choose.randrange(3)):
                model.add(0, stand_in.allocate(choose.randrange(1, 1000)))
        while len(model.live) > 5:
            del model.live[choose.randrange(len(model.live))]
        if choose.random() < 0.03:
            model.add(None, stand_in.allocate(choose.randrange(50_000, 90_000)))
        if choose.random() < 0.2:
            assert account.usage().requested == model.held(0)
            assert account.take_peak() == model.take_peak(0)


@pytest.mark.parametrize("seed", range(3))
def test_the_native_meter_with_owners_in_threads_at_once(cpu, seed):
    def work(owner):
        choose, model = random.Random(seed * OWNERS + owner), Model()
        for _ in range(300):
            with charged(accounts[owner]):
                model.add(0, cpu.allocate(choose.randrange(1, 50_000)).fill_(1))
                if choose.random() < 0.6:
                    del model.live[choose.randrange(len(model.live))]
        return model

    accounts = [cpu.account() for _ in range(OWNERS)]
    with ThreadPoolExecutor(OWNERS) as pool:
        models = list(pool.map(work, range(OWNERS)))
    assert [a.usage().requested for a in accounts] == [model.held(0) for model in models]
    assert [a.take_peak() for a in accounts] == [model.take_peak(0) for model in models]
    assert cpu.meter.device_used_bytes(0) == sum(model.held(0) for model in models)
