"""Rejects source that C++ would accept and Metal would not.

C++ for OpenCL has address spaces much like Metal's, so clang does most of the work. Its syntax
tree shows the conversions that only OpenCL allows, and a lint covers the rest.
"""

import re

from . import translate
from .errors import CompileError
from .syntax_tree import Node, nodes_from
from .toolchain import PRELUDE, TARGET, zig

_BUILT_IN_TYPE = r"(?:T|vec<[^>]*>|b?float\w*|half\d?|bool|void|u?(?:char|short|int|long)\w{0,4})"
_BARE_POINTER = (
    r"(?:[;{}(,]|_cast<)\s*"  # Where a declaration or a cast starts,
    rf"(?:const\s+)?{_BUILT_IN_TYPE}(?:\s+const)?[*&]"  # the type comes at once,
    r"\s*(?:\w+\s*[=,;)]|[>)])"  # and then a name or the end of the cast.
)

_FORBIDDEN = {
    r"#\s*include(?!\s*<metal_\w+>)": "MLX compiles a string, which can include only <metal_...>",
    r"(?:[=(,{?:]|\breturn)\s*\[[\w\s&=,*]*\]\s*[({]": "older versions of Metal have no lambdas",
    r"\b(?:double|long\s+long)\b": "Metal has neither double nor long long",
    r"\b(?:goto|new|throw|try|virtual|dynamic_cast|typeid|asm)\b": "Metal lacks this part of C++",
    r"\b(?:std|emulator)\s*::": "Metal has no such namespace",
    rf"\b{_BUILT_IN_TYPE}\s+(?:kernel|vertex|fragment)\b": "this name is a keyword in Metal",
    _BARE_POINTER: "a pointer or reference needs an address space",
}

_FLAGS = (
    *("-x", "clcpp", "-cl-std=clc++2021", "-cl-no-stdinc", "-cl-single-precision-constant"),
    *("-Wno-everything", "-Werror=return-type", "-Werror=vla", "-Werror=c++20-extensions"),
    *("-Wimplicit-float-conversion", "-fsyntax-only", "-Xclang", "-ast-dump"),
)

_IMPLICIT_BFLOAT = re.compile(r"^kernel\.metal:(\d+):.*implicit conversion.* to .*'__bf16'", re.M)
_SPACE = re.compile(r"__(global|local|constant)\b")


def check(source: str) -> None:
    """Raise CompileError unless `source`, a whole Metal file, looks like one Metal accepts."""
    _lint(source)
    code = translate.as_cpp(source)
    clang = zig("clang", *TARGET, *_FLAGS, "-include", PRELUDE, "-", source=code)
    if found := _IMPLICIT_BFLOAT.search(clang.stderr):
        raise _error(source, int(found[1]), "Metal converts to bfloat only with a cast")
    for node in nodes_from("kernel.metal", clang.stdout):
        if _changes_address_space(node):
            raise _error(source, node.line, "Metal does not convert between address spaces")
        if _is_global_variable(node):
            raise _error(source, node.line, "a variable outside a function must be `constant`")


def _lint(source: str) -> None:
    def reject(pattern: str, text: str, reason: str) -> None:
        if found := re.search(pattern, text):
            raise _error(source, text.count("\n", 0, found.end()) + 1, reason)

    reject(r"[^\x00-\x7f]", source, "the source must be ASCII, comments included")
    code = re.sub(r'"[^"\n]*"', '""', translate.without_comments(source))
    for pattern, reason in _FORBIDDEN.items():
        reject(pattern, code, reason)


def _changes_address_space(operand: Node) -> bool:
    """`thread` is OpenCL's generic space here, to which device and threadgroup memory convert."""
    cast = operand.parent
    if not cast or not re.search("<(AddressSpaceConversion|LValueBitCast)>", cast.details):
        return False
    user = cast.parent
    while user.kind == "ImplicitCastExpr":
        user = user.parent
    # Copies and operators take a whole value by reference. In Metal they work in every space.
    binds_reference = cast.kind == "ImplicitCastExpr" and " lvalue " in cast.details
    if binds_reference and user.kind in ("CXXConstructExpr", "CXXOperatorCallExpr"):
        return False
    return _SPACE.findall(cast.type)[:1] != _SPACE.findall(operand.type)[:1]


def _is_global_variable(node: Node) -> bool:
    outside_functions = not node.parent or node.parent.kind != "DeclStmt"
    return node.kind == "VarDecl" and outside_functions and "__global" in node.type


def _error(source: str, line: int, reason: str) -> CompileError:
    quoted = "".join(source.split("\n")[line - 1 : line]).strip()
    return CompileError(f"kernel.metal:{line}: {reason}\n{line} | {quoted}")
