"""Faults inside vLLM's worker. Healthy twins use the worker that these extend."""

import multiprocessing
import time
from collections import OrderedDict

import pytest
import torch

from examples import bugs
from pytest_memprofile._engines.vllm.generic.worker import VirtualWorker
from tests.gallery import toys
from tests.gallery.toys import KiB, MiB, block_of

MODELS_BY_NAME = {}


class Healthy(VirtualWorker):
    pass


class _Patched(VirtualWorker):
    def determine_available_memory(self):
        with pytest.MonkeyPatch.context() as patch:
            type(self).bug(patch)
            return super().determine_available_memory()


class Autograd(_Patched):
    bug = bugs.profile_with_autograd


class WholeDevice(_Patched):
    bug = bugs.size_from_whole_device


class WholeProcess(_Patched):
    bug = bugs.size_from_whole_process


class _Keeping(VirtualWorker):
    def load_model(self, **options):
        super().load_model(**options)
        model = self.get_model()
        self.keep_in(model.get_language_model() if hasattr(model, "visual") else model, model)


class OutputOnDecoderLayer(_Keeping):
    def keep_in(self, language, model):
        toys.after_each(language.model.layers, toys.keep_on_module)


class ListOfEncoderOutputs(_Keeping):
    def keep_in(self, language, model):
        outputs = model.visual.all_outputs = []
        toys.after_each(model.visual.blocks, lambda layer, output: outputs.append(output))


class CycleInDecoderLayer(_Keeping):
    def keep_in(self, language, model):
        toys.after_each(language.model.layers, toys.keep_in_cycle)


class OutputOnEveryLayer(_Keeping):
    def keep_in(self, language, model):
        for module in model.modules():
            if isinstance(module, torch.nn.ModuleList):
                toys.after_each(module, toys.keep_on_module)


class SmallDummyInput(VirtualWorker):
    def determine_available_memory(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self.model_runner, "max_num_tokens", 16)
            return super().determine_available_memory()


class _OnRequest(VirtualWorker):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.cache = OrderedDict()

    def execute_model(self, scheduler_output):
        for request in scheduler_output.scheduled_new_reqs:
            self.on_request(tuple(request.prompt_token_ids))
        return super().execute_model(scheduler_output)


class BufferOnFirstRequest(_OnRequest):
    size = 64 * MiB

    def on_request(self, prompt):
        if not self.cache:
            self.cache["workspace"] = block_of(self.size)


class SmallOneOffStep(BufferOnFirstRequest):
    size = 2 * MiB


class UnboundedDeviceCache(_OnRequest):
    def on_request(self, prompt):
        self.cache[prompt] = block_of(64 * KiB)


class UnboundedHostCache(_OnRequest):
    def on_request(self, prompt):
        self.cache[prompt] = bytearray(64 * KiB)


class BoundedCache(_OnRequest):
    def on_request(self, prompt):
        self.cache[prompt] = block_of(64 * KiB), bytearray(64 * KiB)
        if len(self.cache) > 30:
            self.cache.popitem(last=False)


class GlobalHoldsModel(VirtualWorker):
    def load_model(self, **options):
        super().load_model(**options)
        MODELS_BY_NAME["last"] = self.get_model()


class HelperOutlivesEngine(VirtualWorker):
    def load_model(self, **options):
        super().load_model(**options)
        multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,)).start()


class WeightsOutsideSleepPool(VirtualWorker):
    def load_model(self, **options):
        super().load_model(**options)
        for weight in self.get_model().model.layers.parameters():
            weight.data = weight.data.clone()


class SecondCopyWhileLoading(VirtualWorker):
    def load_model(self, **options):
        super().load_model(**options)
        weights = list(self.get_model().parameters())
        repacked = [weight.data.clone() for weight in weights]
        for weight, copy in zip(weights, repacked, strict=True):
            weight.data = copy


class EveryRankTouchesDevice0(VirtualWorker):
    def load_model(self, **options):
        super().load_model(**options)
        with torch.accelerator.device_index(0):
            self.flags = block_of(4 * KiB)
