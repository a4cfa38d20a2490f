"""Rejects source that C++ would accept and Metal would not.

C++ for OpenCL has Metal's four address spaces, so clang can check them once its generic space,
which Metal lacks, is turned off. A lint covers what the two languages do not share.
"""

import re

from . import translate
from .errors import CompileError
from .toolchain import PRELUDE, TARGET, zig

_NAME = r"[A-Za-z_]\w*"

_RULES = {
    r"#\s*include(?!\s*<metal_\w+>)": "MLX compiles a string, which can include only <metal_...>",
    r"(?:[=(,{?:]|\breturn)\s*\[[\w\s&=,*]*\]\s*[({]": "Metal has no lambdas before 3.2",
    r"\b(?:double|long\s+long)\b": "Metal has neither double nor long long",
    r"\b(?:goto|new|throw|try|virtual|dynamic_cast|typeid|thread_local|asm)\b|(?<!= )\bdelete\b": (
        "Metal leaves out this part of C++"
    ),
    r"\b(?:std|emulator)\s*::": "Metal has no such namespace",
    r"\b(?:int|uint|short|ushort|float|bool|auto)\s+(?:kernel|vertex|fragment)\b": (
        "this name is a keyword in Metal"
    ),
    rf"\b(?:struct|class)\s+{_NAME}\s*:\s*\w": "Metal does not promise derived classes",
}

_FLAGS = (
    *("-x", "clcpp", "-cl-std=clc++2021", "-cl-no-stdinc", "-nostdinc", "-fsyntax-only"),
    *("-cl-single-precision-constant", "-Wno-everything", "-Werror=return-type", "-Werror=vla"),
    *("-Werror=c++20-extensions", "-Wimplicit-float-conversion"),
)

_IMPLICIT_BFLOAT = re.compile(r"^kernel\.metal:.*implicit conversion.* to .*'__bf16'.*\n.*", re.M)


def check(source: str) -> None:
    """Raise CompileError unless `source`, a whole Metal file, passes the lint and the types."""
    lint(source)
    check_types(source)


def lint(source: str) -> None:
    if found := re.search(r"[^\x00-\x7f]", source):
        raise _error(source, found, "the source must be ASCII, comments included")
    code = re.sub(r'"[^"\n]*"', '""', translate.without_comments(source))
    for pattern, reason in _RULES.items():
        if found := re.search(pattern, code):
            raise _error(source, found, reason)


def check_types(source: str) -> None:
    code = translate.as_cpp(source)
    result = zig("clang", *TARGET, *_FLAGS, "-include", PRELUDE, "-", source=code)
    if found := _IMPLICIT_BFLOAT.search(result.stderr):
        raise CompileError(f"Metal converts to bfloat only with a cast:\n{found[0]}")


def _error(source: str, found: re.Match, reason: str) -> CompileError:
    index = found.string.count("\n", 0, found.end())
    line = source.split("\n")[index].strip()
    return CompileError(f"kernel.metal:{index + 1}: {reason}:\n{line}")
