// Householder's reduction of a D × D matrix, one a block. `eigenvalues.py` has the method.
// A matrix's band is its diagonal, and then the squares of the numbers beside that.

#include "triangle.cuh"

template <class T, int GRID>
struct Reduction : Triangle<T, GRID, D> {
  using Base = Triangle<T, GRID, D>;
  using Base::a, Base::across, Base::c, Base::r, Base::TILES;

  // A row's sum goes to shared memory in this many parts. That memory has 48 KiB at most.
  static constexpr int PARTS = sizeof(T) * D > 1024 ? 4 : GRID;

  struct Shared {
    typename Base::Vector x, y;
    T by_row[PARTS][TILES * GRID + (GRID == 8 ? 4 : 1)], by_column[GRID][TILES * GRID + 8];
    T diagonal;
  };

  T diagonal, square;  // what the band last gained

  // Clears row and column k with I - βvvᵀ.
  __device__ __forceinline__ void reflect(int tile, int k, Shared& shared, double* band) {
    this->share(tile, k, shared.x, shared.diagonal);
    T v_row[TILES], v_column[TILES], lead = k + 1 < D ? shared.x[k + 1] : 0;
    diagonal = shared.diagonal, square = 0;
    FROM(i, tile) {
      v_row[i] = shared.x.of[r][i], v_column[i] = shared.x.of[c][i];
      square += v_column[i] * v_column[i];
    }
    square = across(square);
    if (threadIdx.x == 0) band[k] = diagonal, band[D + k] = square;
    T norm = copysign(sqrt(square), lead);
    // A row this small is below the rounding of the trace: leave it unreflected.
    T beta = square > T(1e-32) ? 1 / (square + lead * norm) : 0;
    FROM(i, tile) if (i <= tile + 1) {
      if (i * GRID + r == k + 1) v_row[i] += norm;
      if (i * GRID + c == k + 1) v_column[i] += norm;
    }

    // y = βAv. A tile above the diagonal stands for its mirror image too.
    FROM(i, tile) {
      T along = 0, down = 0;
      FROM(j, i) along += a[i][j] * v_column[j];
      FROM(j, tile) if (j < i) down += a[j][i] * v_row[j];
      along = across(along, PARTS);
      if (PARTS == GRID || c < PARTS) shared.by_row[c][i * GRID + r] = along;
      shared.by_column[r][i * GRID + c] = down;
    }
    __syncthreads();
    UNROLL for (int turn = tile / GRID; turn * GRID < TILES; turn++) {
      int i = turn * GRID + r;
      if (i < tile || i >= TILES) continue;
      T along = 0, down = 0;
      UNROLL for (int part = 0; part < GRID; part++) {
        if (part < PARTS) along += shared.by_row[part][i * GRID + c];
        down += shared.by_column[part][i * GRID + c];
      }
      shared.y.of[c][i] = beta * (along + down);
    }
    __syncthreads();

    // A -= v(y - βvᵀy·v)ᵀ + yvᵀ
    T y_column[TILES], product = 0;
    FROM(j, tile) y_column[j] = shared.y.of[c][j], product += y_column[j] * v_column[j];
    product = beta * across(product);
    FROM(i, tile) FROM(j, i) a[i][j] -= shared.y.of[r][i] * v_column[j];
    FROM(j, tile) y_column[j] -= product * v_column[j];
    FROM(i, tile) FROM(j, i) a[i][j] -= v_row[i] * y_column[j];
  }

  // From row k on, while `go_on()`. Returns the first row that is left.
  template <class GoOn>
  __device__ __forceinline__ int reduce(int k, double* band, GoOn go_on) {
    __shared__ Shared shared;
    bool going = true;
    FROM(tile, 0)
      for (; k < min(D, (tile + 1) * GRID) && (going = going && go_on()); k++)
        reflect(tile, k, shared, band);
    return k;
  }
};

// Reflects a matrix over its trace in float64, until the rest is flat or next to nothing.
extern "C" __global__ __launch_bounds__(256, D > 128 ? 1 : 2) void reduce_wide(
    const double* matrices, double* traces, double* bands, float* rests, int* done, double ratio) {
  __shared__ double sums[2][16];
  size_t matrix = blockIdx.x;
  Reduction<double, 16> m;
  double trace = 0, squares = 0;
  m.each([&](double& number, int i, int j) {
    number = i < D && j < D ? matrices[matrix * D * D + min(i, j) * D + max(i, j)] : 0;
    if (i == j) trace += number;
  });
  auto total = [&](double term, double* parts) {
    parts[m.r] = m.across(term);
    __syncthreads();
    return m.across(parts[m.c]);
  };
  trace = total(trace, sums[0]);
  if (threadIdx.x == 0) traces[matrix] = trace < 0 ? 0 : trace;  // NaN stays
  double scale = trace > 0 ? 1 / trace : 1;
  m.each([&](double& number, int i, int j) {
    number *= scale;
    squares += (i / 16 == j / 16 ? 1 : 2) * number * number;
  });
  squares = total(squares, sums[1]) + 1e-14;  // so that cancellation never makes it too small
  trace = trace > 0, m.diagonal = m.square = 0;
  int k = m.reduce(0, bands + matrix * 2 * D, [&] {
    trace -= m.diagonal, squares -= m.diagonal * m.diagonal + 2 * m.square;
    return trace > 1e-8 && trace * trace < ratio * ratio * squares;
  });
  if (threadIdx.x == 0) done[matrix] = k;
  m.each([&](double& number, int i, int j) {
    if (i < D && j < D) rests[matrix * D * D + i * D + j] = number;
  });
}

// Goes on to the end in float32, with NARROW × NARROW threads.
extern "C" __global__ __launch_bounds__(NARROW * NARROW, 256 / NARROW / NARROW) void reduce_narrow(
    const float* rests, double* bands, const int* done) {
  size_t matrix = blockIdx.x;
  Reduction<float, NARROW> m;
  m.each([&](float& number, int i, int j) {
    number = i < D && j < D ? rests[matrix * D * D + i * D + j] : 0;
  });
  m.reduce(done[matrix], bands + matrix * 2 * D, [] { return true; });
}
