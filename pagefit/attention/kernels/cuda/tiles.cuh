// Tiles of 16-bit elements in shared memory, and a warp's two products with them.
//
// A tile is stored as blocks of 64 dims. Within a block, the eight 16-byte pieces of a row are
// permuted by the row's number, so that a column lies in all banks. Hopper's matrix instructions
// know this order as the 128-byte swizzle.
//
// Each warp has 16 rows. Its scores and outputs are 16 x 8 pieces, held as mma.cuh's c.

template <int ROWS>
DEVICE int tile_offset(int row, int dim) {
  return (dim / 64 * ROWS + row) * 64 + (dim % 64 ^ row % 8 * 8);
}

// Sixteen keys' weights, as mma.cuh's a.
template <typename T>
DEVICE uint4 pack_weights(const float (&low)[4], const float (&high)[4]) {
  return {Mma<T>::pack(low[0], low[1]), Mma<T>::pack(low[2], low[3]),
          Mma<T>::pack(high[0], high[1]), Mma<T>::pack(high[2], high[3])};
}

// Four 8 x 8 matrices. Lane i names row i % 8 of matrix i / 8.
template <bool TRANSPOSED>
DEVICE uint4 load_matrices(const void* row) {
  const unsigned address = __cvta_generic_to_shared(row);
  uint4 m;
  if constexpr (TRANSPOSED) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(address));
  }
  return m;
}

// For every card from Ampere on: each warp loads its own operands.
template <typename T, int D, int ROWS, int KEYS, bool HOPPER>
struct Products {
  static DEVICE void publish_tiles() {}

  static DEVICE void start_scores(float (&scores)[KEYS / 8][4], const T* queries, const T* keys) {
    const int lane = threadIdx.x % 32;
    UNROLL for (int i = 0; i < KEYS / 2; i++) scores[i / 4][i % 4] = 0;
    UNROLL for (int dim = 0; dim < D; dim += 16) {
      const uint4 q = load_matrices<false>(queries + tile_offset<ROWS>(threadIdx.x / 32 * 16 + lane % 16, dim + lane / 16 * 8));
      UNROLL for (int j = 0; j < KEYS / 8; j += 2) {
        const uint4 k = load_matrices<false>(keys + tile_offset<KEYS>(8 * j + lane % 8 + lane / 16 * 8, dim + lane / 8 % 2 * 8));
        Mma<T>::add(scores[j], q, k.x, k.y);
        Mma<T>::add(scores[j + 1], q, k.z, k.w);
      }
    }
  }

  static DEVICE void finish_scores(float (&)[KEYS / 8][4]) {}

  static DEVICE void add_values(float (&output)[D / 8][4], const float (&weights)[KEYS / 8][4], const T* values) {
    const int lane = threadIdx.x % 32;
    UNROLL for (int j = 0; j < KEYS / 8; j += 2) {
      const uint4 w = pack_weights<T>(weights[j], weights[j + 1]);
      UNROLL for (int d = 0; d < D / 8; d += 2) {
        const uint4 v = load_matrices<true>(values + tile_offset<KEYS>(8 * j + lane % 16, 8 * d + lane / 16 * 8));
        Mma<T>::add(output[d], w, v.x, v.y);
        Mma<T>::add(output[d + 1], w, v.z, v.w);
      }
    }
  }
};

// Hopper's 64 x 64 x 16 product, which four warps start together and wait for later.
template <typename T>
struct GroupMma;

#define PIECE(c, i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define PIECES(c) PIECE(c, 0), PIECE(c, 1), PIECE(c, 2), PIECE(c, 3), PIECE(c, 4), PIECE(c, 5), PIECE(c, 6), PIECE(c, 7)
#define GROUP_MMA(NAME)                                                                  \
  "wgmma.mma_async.sync.aligned.m64n64k16.f32." NAME "." NAME " "                        \
  "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "              \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
#define DEFINE_GROUP_MMA(T, NAME)                                                                  \
  template <>                                                                                      \
  struct GroupMma<T> {                                                                             \
    /* c = a * transposed b, plus c if `keep`; a and b in shared memory */                         \
    static DEVICE void of_tiles(float (*c)[4], unsigned long long a, unsigned long long b, bool keep) { \
      asm volatile("{ .reg .pred p; setp.ne.b32 p, %34, 0; " GROUP_MMA(NAME) "%32, %33, p, 1, 1, 0, 0; }" \
                   : PIECES(c) : "l"(a), "l"(b), "r"(int(keep)));                                  \
    }                                                                                              \
    /* c += a * b; a in registers */                                                               \
    static DEVICE void add(float (*c)[4], uint4 a, unsigned long long b) {                         \
      asm volatile(GROUP_MMA(NAME) "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;"                        \
                   : PIECES(c) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));                  \
    }                                                                                              \
  };

DEFINE_GROUP_MMA(__half, "f16")
DEFINE_GROUP_MMA(__nv_bfloat16, "bf16")

// On Hopper the tensor cores read the tiles themselves.
template <typename T, int D, int ROWS, int KEYS>
struct Products<T, D, ROWS, KEYS, true> {
  static_assert(KEYS == 64 && ROWS % 64 == 0);

  // Before the barrier that follows a load: the tensor cores do not see ordinary writes without it.
  static DEVICE void publish_tiles() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

  static DEVICE void start_scores(float (&scores)[KEYS / 8][4], const T* queries, const T* keys) {
    const unsigned long long q = describe(queries + threadIdx.x / 128 * 64 * 64), k = describe(keys);
    begin(scores);
    UNROLL for (int dim = 0; dim < D; dim += 16) {
      GroupMma<T>::of_tiles(scores, q + tile_offset<ROWS>(0, dim) / 8, k + tile_offset<KEYS>(0, dim) / 8, dim > 0);
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  static DEVICE void finish_scores(float (&scores)[KEYS / 8][4]) { finish(scores); }

  static DEVICE void add_values(float (&output)[D / 8][4], const float (&weights)[KEYS / 8][4], const T* values) {
    uint4 w[KEYS / 16];
    UNROLL for (int j = 0; j < KEYS / 16; j++) {
      w[j] = pack_weights<T>(weights[2 * j], weights[2 * j + 1]);
      asm volatile("" : "+r"(w[j].x), "+r"(w[j].y), "+r"(w[j].z), "+r"(w[j].w));
    }
    const unsigned long long v = describe(values);
    begin(output);
    UNROLL for (int j = 0; j < KEYS / 16; j++) {
      UNROLL for (int dim = 0; dim < D; dim += 64) {
        GroupMma<T>::add(output + dim / 8, w[j], v + tile_offset<KEYS>(16 * j, dim) / 8);
      }
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    finish(output);
  }

  // The address in units of 16 bytes, 1,024 bytes from eight rows to the next, and the swizzle.
  static DEVICE unsigned long long describe(const T* tile) {
    constexpr unsigned long long EIGHT_ROWS = 1024 / 16;
    return (__cvta_generic_to_shared(tile) & 0x3ffff) / 16 | EIGHT_ROWS << 16 | EIGHT_ROWS << 32 | 1ULL << 62;
  }

  // The compiler must not touch a product's registers between these two.
  template <int N>
  static DEVICE void begin(float (&c)[N][4]) {
    UNROLL for (int i = 0; i < N; i++) asm volatile("" : PIECE(c, i));
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  }

  template <int N>
  static DEVICE void finish(float (&c)[N][4]) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    UNROLL for (int i = 0; i < N; i++) asm volatile("" : PIECE(c, i));
  }
};
