"""Supplies the values that the driver's kernels do not compute.

torch_npu runs each operator and allocates its true results. If it launched a kernel, the CPU then
computes the same operator on the same memory. A dry run does that for small tensors only, and what
it does not compute reads as zeros.
"""

import functools
import os
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pytest_memprofile._errors import MemprofileError
from pytest_memprofile._simulation.ascend import stream
from pytest_memprofile._simulation.ascend.extents import (
    is_dense,
    is_large,
    overlap,
    tensors_in,
    zero,
)
from pytest_memprofile._simulation.ascend.library import driver
from pytest_memprofile._simulation.ascend.operators import NEEDED_IN_DRY_RUN, PLAIN_TORCH
from pytest_memprofile._simulation.host_guard import require_host_memory
from pytest_memprofile._simulation.host_view import on_host
from pytest_memprofile._simulation.refusals import refuse

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

DRY_RUN = os.environ["MEMPROFILE_NPU_DRY_RUN"] == "1"

_KEY = "PrivateUse1"
_MOVES_NO_VALUES = {"_local_scalar_dense", "is_pinned", "_pin_memory", "record_stream", "set_"}
_MOVES_NO_VALUES |= {"_copy_from_and_resize"}  # of its own: it calls `copy_`
_ALLOCATES_ONLY = {"empty", "empty_strided", "empty_like", "new_empty", "empty_with_format"}
_ZEROS = {"zero_", "zeros", "zeros_like", "new_zeros"}
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "matmul", "linear"}
# These touch only the elements that an index names, however large their first argument is.
_INDEXED = {
    *("index", "index_select", "gather", "take", "index_put_", "_index_put_impl_"),
    *("scatter_", "scatter_add_", "index_copy_", "index_fill_", "index_add_", "put_"),
}
# These have no gradient, and torch_npu also runs them at autograd's key, which would pass us by.
_RUN_BY_AUTOGRAD = {"one_hot", "argsort", "__ior__", "fill_diagonal_"}
# A kernel would tell torch_npu the size of their results.
_SIZED_BY_VALUES = {
    *("nonzero", "masked_select", "_unique", "_unique2", "unique_dim", "unique_consecutive"),
    *("unique_dim_consecutive", "bincount"),
}


class _Thread(threading.local):
    def __init__(self) -> None:
        self.driver = driver().memprofile_thread_state().contents
        self.caller: _Operator | None = None  # the innermost operator that torch_npu is running


_thread = _Thread()
_libraries: dict[str, torch.library.Library] = {}
_covered: set[str] = set()
_namespaces = {"aten", "npu", "atb"}


def install() -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in torch._C._dispatch_get_registrations_for_dispatch_key(_KEY):
            if name.partition("::")[0] in _namespaces and name not in _covered:
                _covered.add(name)
                _cover(name)


def cover_namespace(namespace: str) -> None:
    """Call once an extension has registered its operators."""
    _namespaces.add(namespace)
    if _covered:
        install()


def _cover(qualified: str) -> None:
    namespace, _, overload = qualified.partition("::")
    name, _, variant = overload.partition(".")
    operator = getattr(
        getattr(getattr(torch.ops, namespace), name, None), variant or "default", None
    )
    if operator is None or f"{namespace}/{overload}/{_KEY}" in torch.library._impls:
        return  # it has no schema, or is written in Python with operators that are covered
    if operator.is_view or torch.Tag.inplace_view in operator.tags or name in _MOVES_NO_VALUES:
        return
    if namespace not in _libraries:
        _libraries[namespace] = torch.library.Library(namespace, "IMPL")
    kernel = _Operator(operator, name).run
    _libraries[namespace].impl(overload, kernel, _KEY, with_keyset=True, allow_override=True)
    if name in _RUN_BY_AUTOGRAD:
        onward = torch.library.fallthrough_kernel
        _libraries[namespace].impl(overload, onward, f"Autograd{_KEY}", allow_override=True)


class _Operator:
    def __init__(self, operator: Any, name: str) -> None:
        self._operator, self._name = operator, name
        self._kernel = torch.library.get_kernel(operator, _KEY)
        self._is_aten = operator.namespace == "aten"
        self._is_mutable = operator._schema.is_mutable
        self._full_name = f"{operator.namespace}::{name}"
        self._is_sized_by_values = (
            self._is_aten and name in _SIZED_BY_VALUES and not self._is_mutable
        )
        # Anything else may be making a mask or a table that later passes read.
        self._is_arithmetic = name in _PRODUCTS if self._is_aten else name not in NEEDED_IN_DRY_RUN
        # Operators inside any other could overwrite its inputs before the CPU has read them.
        self._may_read_inner_values = self._is_aten and not self._is_mutable

    def run(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_sized_by_values:
            return self._compute_then_allocate(args, kwargs)
        if self._full_name in ("aten::index", "aten::_index_put_impl_"):
            args = (args[0], _masks_as_indices(args[1]), *args[2:])
        thread = _thread
        caller, state = thread.caller, thread.driver
        if caller and not caller._may_read_inner_values:
            return self._launch(keys, args, kwargs)
        launched = state.kernels_launched
        thread.caller, state.copies_are_kernels = self, self._is_aten and self._is_mutable
        try:
            result = self._launch(keys, args, kwargs)
        finally:
            thread.caller, state.copies_are_kernels = caller, False
        if (DRY_RUN or caller) and stream.work_waits():
            return result
        if self._name in _ALLOCATES_ONLY:
            may_stay_unwritten = DRY_RUN or not stream.results_are_read()
            if may_stay_unwritten and not caller and not result.is_meta and is_dense(result):
                zero(result)
        elif state.kernels_launched != launched:
            unread = self._is_arithmetic and not stream.results_are_read()
            small_only = DRY_RUN or caller is not None or unread
            return self._supply(args, kwargs, result, small_only=small_only)
        return result

    def _launch(self, keys: Any, args: Arguments, kwargs: Keywords) -> Any:
        for place in self._tensor_places:
            if place < len(args) and isinstance(args[place], (bool, int, float, complex)):
                args = (*args[:place], _as_tensor(args[place], args), *args[place + 1 :])
        return self._kernel.call_boxed(keys, *args, **kwargs)

    @functools.cached_property
    def _tensor_places(self) -> list[int]:
        formals = self._operator._schema.arguments
        return [place for place, formal in enumerate(formals) if str(formal.type) == "Tensor"]

    def _supply(self, args: Arguments, kwargs: Keywords, result: Any, *, small_only: bool) -> Any:
        makes_zeros = self._name in _ZEROS or (self._name == "fill_" and _is_zero(args[1]))
        if makes_zeros and is_dense(result):
            stream.enqueue(functools.partial(zero, on_host(result)))
            return result
        inputs, results = list(tensors_in((*args, *kwargs.values()))), list(tensors_in([result]))
        if small_only and not self._is_small(inputs, results):
            self._zero_results(inputs, results, kwargs)
            return result
        if not small_only:
            require_host_memory(self._full_name, self._bytes_written(results))
        function = PLAIN_TORCH.get(self._name, self._operator if self._is_aten else None)
        if function is None:
            raise refuse(
                f"the virtual NPU cannot compute the operator {self._full_name}; "
                "add --memprofile-dry-run, which needs no values"
            )
        hosted = on_host(args), {name: _keyword(value) for name, value in kwargs.items()}
        work = functools.partial(self._compute, function, *hosted, on_host(results))
        if isinstance(result, (bool, int, float)):
            return function(*hosted[0], **hosted[1])
        try:
            stream.enqueue(work)
        except (RuntimeError, IndexError, TypeError) as error:
            if not small_only and stream.results_are_read():
                raise self._not_computed(error) from error
            self._zero_results(inputs, results, kwargs)  # it was given meaningless values
        return result

    def _is_small(self, inputs: list[Tensor], results: list[Tensor]) -> bool:
        if not self._is_aten and self._name not in NEEDED_IN_DRY_RUN:
            return False
        if self._name in _INDEXED and not inputs[0].dtype.is_floating_point:
            inputs, results = inputs[1:], [] if self._is_mutable else results
        return not any(map(is_large, inputs)) and not any(map(is_large, results))

    def _bytes_written(self, results: list[Tensor]) -> int:
        return 0 if self._name in _INDEXED else sum(t.numel() * t.element_size() for t in results)

    def _compute(
        self, function: Callable[..., Any], args: Arguments, kwargs: Keywords, results: list[Tensor]
    ) -> None:
        computed = tensors_in([function(*args, **kwargs)])
        for result, values in zip(results, computed, strict=False):
            # A vendor's auxiliary results, such as a pooling's mask, may have shapes of their own.
            if result.numel() == values.numel() and result.data_ptr() != values.data_ptr():
                result.copy_(values.reshape(result.shape))

    def _zero_results(self, inputs: list[Tensor], results: list[Tensor], kwargs: Keywords) -> None:
        """What an operator changes in place stays as it was."""
        overwritten = list(tensors_in([kwargs.get("out")]))
        for result in results:
            is_new = not self._is_mutable and not any(overlap(result, given) for given in inputs)
            if (is_new or any(result is out for out in overwritten)) and is_dense(result):
                zero(result)

    def _compute_then_allocate(self, args: Arguments, kwargs: Keywords) -> Any:
        device = next(t.device for t in tensors_in(args) if not t.is_cpu)
        computed = self._operator(*on_host(args), **kwargs)

        def allocate(values: Tensor) -> Tensor:
            result = torch.empty(values.shape, dtype=values.dtype, device=device)
            on_host(result).copy_(values)
            return result

        return (
            allocate(computed) if isinstance(computed, Tensor) else tuple(map(allocate, computed))
        )

    def _not_computed(self, error: Exception) -> MemprofileError:
        said = str(error).partition(". ")[0]  # torch goes on to list every backend
        return refuse(
            f"the virtual NPU could not compute {self._full_name} on the CPU ({said}); "
            "if the arguments are right, add --memprofile-dry-run, which needs no values"
        )


def _masks_as_indices(indices: list[Tensor | None]) -> list[Tensor | None]:
    """A kernel would tell torch_npu how many elements a mask selects."""
    expanded: list[Tensor | None] = []
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        expanded += index.nonzero().unbind(1) if index is not None and is_mask else [index]
    return expanded


def _as_tensor(number: complex, args: Arguments) -> Tensor:
    """The 1 of `x + 1` reaches us as a number. This tensor gives the result the same dtype."""
    with torch._C.DisableTorchFunction():
        other = next(tensors_in(args), number)
        return torch.tensor(number, device="cpu").to(torch.result_type(other, number))


def _is_zero(value: object) -> bool:
    return isinstance(value, (int, float)) and value == 0


def _keyword(value: Any) -> Any:
    if isinstance(value, torch.Generator) and value.device.type != "cpu":
        # torch_npu has moved its offset on, so each draw gets a seed of its own.
        return torch.Generator().manual_seed(hash((value.initial_seed(), value.get_offset())))
    return on_host(value)


# An operator between two compiled graphs would otherwise have torch.compile trace this method.
_frames = torch._C._dynamo.eval_frame
_SKIP = _frames._FrameAction.SKIP
_frames.set_code_exec_strategy(_Operator.run.__code__, _frames._FrameExecStrategy(_SKIP, _SKIP))
