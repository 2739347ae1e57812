// Enough of CUDA to run our kernels on a CPU. A block's threads are coroutines, and one runs on
// until it must wait, so a missing barrier gives a wrong result or an abort.
// Odd blocks run them backwards.

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <functional>
#include <vector>

#define __global__
#define __device__
#define __forceinline__
#define __launch_bounds__(...)
#define __ldg(place) *(place)
#define __shared__ static
#define __align__(bytes) alignas(bytes)

using std::copysign, std::max, std::min, std::sqrt;
inline double rsqrt(double x) { return 1 / sqrt(x); }

struct double2 { double x, y; };
struct Dim { unsigned x, y, z; } threadIdx, blockIdx, gridDim;
struct Thread {
  ucontext_t entry;
  jmp_buf paused;  // swapcontext would make a system call at each of millions of turns
  bool started;
  char stack[1 << 16];
  int barriers, shuffles;
  double sent[2];
};
std::vector<Thread> threads;
jmp_buf scheduler;
std::function<void()> kernel;
int running;
long idle;  // turns since a thread last got anywhere

inline void give_way() {
  if (++idle > 10'000) abort();  // they wait for each other
  if (!_setjmp(threads[threadIdx.x].paused)) _longjmp(scheduler, 1);
}

inline void take_turn(Thread& thread) {
  if (_setjmp(scheduler)) return;
  if (thread.started) _longjmp(thread.paused, 1);
  thread.started = true;
  setcontext(&thread.entry);
}

inline void __syncthreads() {
  int count = ++threads[threadIdx.x].barriers;
  idle = 0;
  for (Thread& other : threads)
    while (other.barriers < count) give_way();
}

template <class T>
T __shfl_sync(unsigned, T value, int source) {
  Thread& own = threads[threadIdx.x];
  int count = ++own.shuffles;
  idle = 0;
  own.sent[count % 2] = value;
  for (unsigned lane = 0; lane < 32; lane++)
    while (threads[threadIdx.x / 32 * 32 + lane].shuffles < count) give_way();
  return threads[threadIdx.x / 32 * 32 + source].sent[count % 2];
}

template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int mask) {
  return __shfl_sync(lanes, value, threadIdx.x % 32 ^ mask);
}

inline void run_block(bool backwards) {
  for (Thread& thread : threads) {
    getcontext(&thread.entry);
    thread.entry.uc_stack = {thread.stack, 0, sizeof thread.stack};
    thread.barriers = thread.shuffles = thread.started = 0;
    makecontext(&thread.entry, [] { for (kernel(), running--;;) give_way(); }, 0);
  }
  for (running = threads.size(); running;)
    for (unsigned turn = 0; turn < threads.size(); turn++) {
      threadIdx.x = backwards ? threads.size() - 1 - turn : turn;
      take_turn(threads[threadIdx.x]);
    }
}

template <class... Arguments>
void run_grid(void (*entry)(Arguments...), const unsigned* sizes, const void* words) {
  auto next = (const char*)words;
  std::tuple<Arguments...> arguments{*(Arguments*)((next += 8) - 8)...};
  kernel = [&] { std::apply(entry, arguments); };
  gridDim = {sizes[1], sizes[2], sizes[3]};
  threads.resize(sizes[0]);
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; blockIdx.z++)
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) run_block(blockIdx.x % 2);
}
