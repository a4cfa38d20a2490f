import pytest

from . import CompileError, gate

PROGRAM = """
struct Pair {{
  float a, b[2];
  static METAL_FUNC void clear(thread float& x) {{ x = 0; }}
  METAL_FUNC void reset() {{ clear(b[0]); }}
}};
{header}
template <typename T>
[[kernel]] void run(const device T* in, const constant int* table, device float* out) {{
  threadgroup float tile[32];
  float own[4];
  {body}
}}
template [[host_name("run")]] [[kernel]] decltype(run<bfloat16_t>) run<bfloat16_t>;
"""
CONVERTS = "does not convert between address spaces"
UNQUALIFIED = "needs an address space"


def check(body="", header=""):
    gate.check(PROGRAM.format(header=header, body=body))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("thread float* p = out;", CONVERTS),
        ("thread float* p = tile;", CONVERTS),
        ("Pair::clear(out[0]);", CONVERTS),
        ("auto p = reinterpret_cast<thread int*>(out);", CONVERTS),
        ("reinterpret_cast<thread float2&>(out[0]) = float2(1);", CONVERTS),
        ("thread float* p = own; auto q = (device float*)p;", CONVERTS),
        ("reinterpret_cast<device Pair*>(out)->reset();", CONVERTS),
        ("device float* p = tile;", "cannot initialize"),
        ("const device int* p = table;", "cannot initialize"),
        ("auto p = reinterpret_cast<threadgroup float4*>(out);", "reinterpret_cast from"),
        ("table[0] = 1;", "not assignable"),
        ("in[0] = T(1);", "not assignable"),
        ("float* p = own;", UNQUALIFIED),
        ("const float& x = own[0];", UNQUALIFIED),
        ("auto p = reinterpret_cast<vec<T, 4>*>(own);", UNQUALIFIED),
        ("T x = out[0];", "bfloat only with a cast"),
        ("float4 x = half4(1);", "no viable conversion"),
        ("out[0] = min(table[0], 1u);", "ambiguous"),
        ("out[0] = as_type<float>(in[0]);", "size of"),
        ("out[0] = simd_shuffle_xor(int64_t(1), 1);", "no matching function"),
        ("simdgroup_float8x8 m; m.thread_elements() = float2(0);", "no viable overloaded"),
        ("out[0] = expf(1);", "undeclared identifier"),
        ("float row[table[0]];", "not a constant expression"),
        ("auto twice = [&](float x) { return 2 * x; };", "lambdas"),
        ("double x = 0;", "neither double"),
        ("goto end; end:;", "part of C"),
        ("out[0] = std::max(1, 2);", "no such namespace"),
        ("int kernel = 0;", "keyword"),
        ("// 8 \N{MULTIPLICATION SIGN} 8", "ASCII"),
    ],
)
def test_a_body_that_metal_rejects_is_rejected(body, reason):
    with pytest.raises(CompileError, match=reason):
        check(body)


@pytest.mark.parametrize(
    ("header", "reason"),
    [
        ('#include "paged.h"', "can include only"),
        ("#include <cmath>", "can include only"),
        ("constexpr int ROWS = 8;", "must be `constant`"),
        ("struct Tile { static constexpr int rows = 8; };", "must be `constant`"),
        ("void stage() { threadgroup float tile[8]; }", "non-kernel function"),
        ("void fill(float* row);", UNQUALIFIED),
        ("float forgetful(float x) { if (x > 0) return x; }", "does not return a value"),
    ],
)
def test_a_header_that_metal_rejects_is_rejected(header, reason):
    with pytest.raises(CompileError, match=reason):
        check(header=header)


@pytest.mark.parametrize(
    "body",
    [
        "Pair pair; pair.reset(); Pair::clear(own[1]); thread float* p = pair.b;",
        "Pair pair = *reinterpret_cast<device Pair*>(out); *(threadgroup Pair*)tile = pair;",
        "float4 x = static_cast<float4>(*reinterpret_cast<const device vec<T, 4>*>(in));",
        "auto p = reinterpret_cast<threadgroup float4*>(tile); p[0] += p[1] * 2; p[2][1] = p[3].x;",
        "int2 x = *reinterpret_cast<const constant int2*>(table);",
        "const_cast<device T*>(in)[0] = static_cast<T>(out[0]);",
        "threadgroup vec<T, 4> rows[2][8]; threadgroup int count; count = 0;",
        "out[0] = max(own[0], 0.0) * own[table[0]]; // a new double, in a comment",
        "int local = 0, global = 1; out[local] = global;",
        "constexpr int n = 4; if constexpr (n > 2) out[0] = Limits<T>::finite_min;",
    ],
)
def test_a_body_that_metal_accepts_passes(body):
    check(body, header="#include <metal_simdgroup>\nconstant constexpr int ROWS = 8;")


@pytest.mark.parametrize("fault", ["thread float* p = out;", "double x;", "T x = out[0];"])
def test_the_error_quotes_the_line(fault):
    with pytest.raises(CompileError) as error:
        check(f"/* two\nlines */\n{fault}\nout[0] = 1;")
    assert str(error.value).endswith(f"\n14 | {fault}")
