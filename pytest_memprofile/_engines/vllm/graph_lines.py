"""Leads from the code that npugraph_ex generates back to the model's own lines.

The code gains a last comment, which says where each operator came from and is cached with it.
"""

import json
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from pytest_memprofile._compiler import fingerprint
from pytest_memprofile._meters.sites import Frame, generated_from, site_among
from pytest_memprofile._patching import Function, wrapping
from pytest_memprofile._probe.place_names import package_path

_COMMENT = "\n# traced from: "
_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)')
_ASSIGNED = re.compile(r"\s+(\w+) = ")


def install() -> None:
    for patch in _BEFORE_COMPILING:
        patch.apply_on_import()


def _with_lines(method: Function, /, *args: Any, **kwargs: Any) -> Any:
    """torch_npu makes npugraph_ex importable only when it is about to be used."""
    _add_comment.apply()
    _read_comment.apply()
    return method(*args, **kwargs)


_BEFORE_COMPILING = [
    wrapping("vllm_ascend.compilation.compiler_interface", name)(_with_lines)
    for name in ("npugraph_ex_compile", "AscendCompiler.load")
]


@wrapping("npugraph_ex._acl_concrete_graph.fx2acl_converter", "AclConcreteGraph.codegen")
def _add_comment(generate: Function, graph: Any, /, *args: Any, **kwargs: Any) -> str | None:
    code = generate(graph, *args, **kwargs)
    sources = {}
    for node in graph.fx_graph.graph.nodes:
        frames = reversed(_FRAME.findall(node.stack_trace or ""))
        if site := site_among((file, int(line), function) for file, line, function in frames):
            sources[node.name] = [(package_path(f.filename), *f) for f in site if f]
    return code and f"{code}{_COMMENT}{json.dumps(sources)}\n"


@wrapping("npugraph_ex.npu_fx_compiler", "_compile_py_code")
def _read_comment(execute: Function, code: str) -> ModuleType:
    module: ModuleType = execute(code)
    _, found, comment = code.rpartition(_COMMENT)
    if found:
        sources, filename = json.loads(comment), f"<graph {fingerprint((), [code])}>"
        generated_from[filename] = {
            number: [_in_this_checkout(*frame) for frame in sources[assigned[1]]]
            for number, line in enumerate(code.splitlines(), 1)
            if (assigned := _ASSIGNED.match(line)) and assigned[1] in sources
        }
        module.forward.__code__ = module.forward.__code__.replace(co_filename=filename)
    return module


def _in_this_checkout(path: str, traced_file: str, line: int, function: str) -> Frame:
    """The cache may have been filled from the same source in another folder."""
    package, _, inside = path.partition("/")
    folders = getattr(sys.modules.get(package), "__path__", ())
    files = (Path(folder, inside) for folder in folders)
    return Frame(str(next(filter(Path.is_file, files), traced_file)), line, function)
