// R(QᵀQ)Rᵀ of D × D matrices, where RᵀR = KᵀK. The blocks' grid is (heads, layers, sequences), and
// `table` has each sequence's `Sums.grams`. R is padded with zeros to whole tiles.

#include "triangle.cuh"

constexpr int TILE = 16, TILES = (D + TILE - 1) / TILE, SIZE = TILES * TILE;

__device__ const double* gram_of(const double* const* table, int heads, int head) {
  return table[blockIdx.z] + (blockIdx.y * heads + head) * (D * (D + 1) / 2);
}

__device__ size_t place_of(int heads, int head) {
  return (size_t(blockIdx.z) * gridDim.y + blockIdx.y) * heads + head;
}

__device__ int row_start(int i) { return i * D - i * (i + 1) / 2; }

// Cholesky for a key head, with jitter as in `gram.gram_factor`.
extern "C" __global__ __launch_bounds__(TILE * TILE, 2) void factor(
    const double* const* table, double* factors, long queries, double jitter) {
  Triangle<double, TILE, D> m;
  __shared__ decltype(m)::Vector rows[2];  // in turn, so that threads wait only once a row
  __shared__ double pivots[2];
  const double* gram = gram_of(table, queries + gridDim.x, queries + blockIdx.x);
  factors += place_of(gridDim.x, blockIdx.x) * SIZE * SIZE;
  for (bool failed = true; failed && jitter < 2; jitter *= 2) {
    failed = false;
    m.each([&](double& number, int i, int j) {
      number = i <= j && j < D ? gram[row_start(i) + j] : 0;
      if (i == j) number += number * jitter;
    });
    FROM(tile, 0) _Pragma("unroll 1") for (int k = tile * TILE; k < (tile + 1) * TILE; k++) {
      auto& row = rows[k % 2];
      m.share(tile, k, row, pivots[k % 2]);
      double pivot = pivots[k % 2], scale = pivot > 0 ? rsqrt(pivot) : 0;
      failed |= pivot < 0;
      if (int j = tile * TILE + threadIdx.x; j < SIZE)
        factors[k * SIZE + j] = scale * (j == k ? pivot : row[j]);
      FROM(i, tile) {
        double left = row.of[m.r][i] * (scale * scale);
        FROM(j, i) m.a[i][j] -= left * row.of[m.c][j];
      }
    }
  }
}

// A warp adds the product of 16 × 4 and 4 × 8 numbers to `sum`. Lane 4g + t gives (g, t) and
// (g + 8, t) on the left and (t, g) on the right, and has columns 2t and 2t + 1 of those rows.
__device__ void add_product(double (&sum)[4], double top, double bottom, double right) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
      : "+d"(sum[0]), "+d"(sum[1]), "+d"(sum[2]), "+d"(sum[3]) : "d"(top), "d"(bottom), "d"(right));
#elif __CUDA_ARCH__ >= 800
  UNROLL for (int n = 0; n < 4; n += 2)
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+d"(sum[n]), "+d"(sum[n + 1]) : "d"(n ? bottom : top), "d"(right));
#else
  for (int lane = threadIdx.x % 32, k = 0; k < 4; k++)
    for (int n = 0; n < 4; n++)
      sum[n] += __shfl_sync(~0u, n < 2 ? top : bottom, lane / 4 * 4 + k) *
                __shfl_sync(~0u, right, (lane % 4 * 2 + n % 2) * 4 + k);
#endif
}

// One row of tiles, from the diagonal on. R's zeros and the result's mirror image are skipped.
__device__ __forceinline__ void multiply_row(int tile, const double* gram, const double* r, double* out) {
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, row = tile * TILE + g;
  double half_way[TILES][2][4] = {};  // R(QᵀQ)
  for (int k = tile * TILE + t; k < SIZE; k += 4) {
    double top = r[row * SIZE + k], bottom = r[(row + 8) * SIZE + k], right[TILES][2];
    const double* along = gram + row_start(k);
    FROM(j, tile) UNROLL for (int side = 0; side < 2; side++) {
      int column = j * TILE + side * 8 + g;
      const double* place = k <= column ? along + column : gram + k + row_start(column);
      right[j][side] = D == SIZE || max(k, column) < D ? __ldg(place) : 0;
    }
    FROM(j, tile) UNROLL for (int side = 0; side < 2; side++)
      add_product(half_way[j][side], top, bottom, right[j][side]);
  }
  FROM(j, tile) {
    double sums[2][4] = {};
    FROM(k, j) UNROLL for (int part = 0; part < 4; part++) {
      int side = part % 2, eight = part / 2;
      auto& left = half_way[k][eight];
      auto right = *(const double2*)&r[(j * TILE + side * 8 + g) * SIZE + k * TILE + eight * 8 + 2 * t];
      add_product(sums[side], left[0], left[2], right.x);
      add_product(sums[side], left[1], left[3], right.y);
    }
    UNROLL for (int n = 0; n < 8; n++) {
      int i = row + n / 2 % 2 * 8, column = j * TILE + n / 4 * 8 + 2 * t + n % 2;
      if (D == SIZE || max(i, column) < D) out[i * D + column] = sums[n / 4][n % 4];
    }
  }
}

extern "C" __global__ __launch_bounds__(128, 2) void multiply(
    const double* const* table, const double* __restrict__ factors, const long* key_index,
    double* __restrict__ products, long keys) {
  const double* gram = gram_of(table, gridDim.x + keys, blockIdx.x);
  factors += place_of(keys, key_index[blockIdx.x]) * SIZE * SIZE;
  products += place_of(gridDim.x, blockIdx.x) * D * D;
  // A warp takes a long row and a short one, and the longest moves from block to block.
  FROM(tile, 0) if ((threadIdx.x / 32 + blockIdx.x) % 4 == min(tile, 7 - tile))
    multiply_row(tile, gram, factors, products);
}
