// Metal's keywords and scalar types.
#pragma once

// OpenCL's __private would not do: a member function could not hand out its own fields.
#define thread

#ifdef __OPENCL_CPP_VERSION__
#define device __global
#define threadgroup __local
#define constant const __constant
// OpenCL's own half comes with restrictions that Metal's does not have.
#define half _Float16
// Ordinary names in Metal, keywords in OpenCL.
#define global global_
#define local local_
#define generic generic_
#else
#define device
#define threadgroup
#define constant const
using half = _Float16;
#endif

#define METAL_FUNC inline

using bfloat = __bf16;
using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned int;
using ulong = unsigned long;
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using uint8_t = uchar;
using uint16_t = ushort;
using uint32_t = uint;
using uint64_t = ulong;
using size_t = ulong;
using ptrdiff_t = long;

template <typename To, typename From>
constexpr To as_type(From value) {
  return __builtin_bit_cast(To, value);
}

// What translate.py puts in place of `threadgroup T name[n];` in a kernel's body.
#define THREADGROUP_VARIABLE(name, dimensions, ...) \
  typedef __VA_ARGS__ name##_storage dimensions;    \
  threadgroup name##_storage& name = *(threadgroup name##_storage*)THREADGROUP_ADDRESS(name)

#ifdef __OPENCL_CPP_VERSION__
#define THREADGROUP_ADDRESS(name) sizeof(name##_storage)
#else
#define THREADGROUP_ADDRESS(name)                                         \
  ({                                                                      \
    static char name##_label[] = #name;                                   \
    emulator::threadgroup_variable(name##_label, sizeof(name##_storage)); \
  })
#endif
