// A symmetric matrix in the registers of GRID × GRID threads, which work through it row by row.
//
// Rows and columns are dealt out like cards: thread (r, c) holds number (r, c) of each tile on or
// above the diagonal. So all threads keep an equal share of what is left. A register cannot be
// chosen at run time, so every loop over tiles is unrolled, and with it the tiles that are done go.

#define UNROLL _Pragma("unroll")
#define FROM(i, first) UNROLL for (int i = 0; i < TILES; i++) if (i >= (first))

template <class T, int GRID, int ROWS>
struct Triangle {
  static constexpr int TILES = (ROWS + GRID - 1) / GRID;

  // In shared memory. A thread's numbers lie together, and the padding spreads them over the banks.
  struct __align__(16) Vector {
    T of[GRID][(TILES + 3) / 4 * 4 + 16 / sizeof(T)];
    __device__ T& operator[](int index) { return of[index % GRID][index / GRID]; }
  };

  T a[TILES][TILES];
  const int r = threadIdx.x / GRID, c = threadIdx.x % GRID;

  // Calls `visit(number, row, column)` for this thread's numbers.
  template <class Visit>
  __device__ __forceinline__ void each(Visit visit) {
    FROM(i, 0) FROM(j, i) visit(a[i][j], i * GRID + r, j * GRID + c);
  }

  // Row k, which lies in that row of tiles, with zeros up to its diagonal.
  __device__ __forceinline__ void share(int tile, int k, Vector& row, T& diagonal) {
    if (r == k % GRID) {
      FROM(j, tile) row.of[c][j] = j > tile || c > r ? a[tile][j] : 0;
      if (c == r) diagonal = a[tile][tile];
    }
    __syncthreads();
  }

  // Over the threads of one `r` whose `c` are a multiple of `apart` from this one's.
  __device__ __forceinline__ static T across(T term, int apart = 1) {
    UNROLL for (int step = apart; step < GRID; step *= 2) term += __shfl_xor_sync(~0u, term, step);
    return term;
  }
};
