"""Keeps vllm-ascend from caching one graph under the name of another.

It caches through a hook, which it leaves in place if compiling raises. vLLM goes on after such an
error in loading a cached model. The next graph, such as a draft model's, is then saved in its file.
"""

from typing import Any

from pytest_memprofile._patching import Function, Patch, wrapping

# Changes nothing while applied, and puts the method back afterwards.
_restore = Patch("npugraph_ex.npu_fx_compiler", "_NpuFxCompiler._get_compiled_gm", lambda m: m)


@wrapping("vllm_ascend.compilation.compiler_interface", "npugraph_ex_compile")
def remove_hook_after_compiling(compile_graph: Function, /, *args: Any, **kwargs: Any) -> Any:
    with _restore.applied():
        return compile_graph(*args, **kwargs)
