// Draws for the rows with a small top-k, a block to each, and leaves -1 for kernel.py in the others.
//
// One pass over the row finds a bound on its k-th largest logit. The few tokens that reach it are listed and sorted,
// and then each has a thread. reference.py has the method of the draw. Only __syncthreads guards shared memory.
#include <tilewright/detail/numeric.cuh>
#include <tilewright/detail/threads.cuh>

using namespace tw;

using Logit = CONFIG_LOGIT;
constexpr int THREADS = CONFIG_THREADS;  // and the most tokens on the list
constexpr int LANES = CONFIG_LANES;
constexpr int GROUPS = 256;  // of threads. The k-th largest of their maxima is the bound
constexpr int PARTS = THREADS / GROUPS;
constexpr int LARGEST_K = CONFIG_LARGEST_K;
constexpr int WIDTH = 16 / sizeof(Logit);
constexpr int AT_ONCE = 8;  // loads to a thread
constexpr u64 GOLDEN = 0x9E3779B97F4A7C15;

struct Problem {
  i64 row_stride;
  int length, top_k;  // this and the rest serve where there is no tensor
  float temperature, top_p, min_p;
};

struct alignas(16) Chunk {
  Logit at[WIDTH];
};

struct Token {
  float logit;
  int column;
};

struct Entrant {
  float weight;
  int lane;
};

struct Shared {
  float maxima[THREADS];  // of each thread's chunks
  alignas(16) float group_maxima[GROUPS];
  int last_place;                      // GROUPS times the place of the lowest group among the first k, plus its number
  int holders[THREADS], holder_count;  // the threads whose chunks reach the bound
  Token listed[THREADS], sorted[THREADS];
  int count;
  Entrant entrants[THREADS];  // in the order of `sorted`, like `ahead`
  float ahead[THREADS];       // the weight of the tokens before each
  u32 best, winner;           // of a race
};
__shared__ Shared shared;

TW_DEVICE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

TW_DEVICE u64 mix(u64 bits) {
  bits += GOLDEN;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

// Every thread calls this, and those that do not enter have no weight. Returns the winner's `name`, the lowest if tied.
TW_DEVICE u32 race(float weight, u32 entrant, u32 name, u64 state, u64 number) {
  if (threadIdx.x == 0) shared.best = 0;
  __syncthreads();
  u32 result = 0;  // a positive float, whose bits are in the same order
  if (weight > 0) {
    const float uniform = (int(mix(state + (entrant + (number << 32)) * GOLDEN) >> 41) + 0.5f) * 0x1p-23f;
    result = __float_as_uint(weight / -logf(uniform));
    atomicMax(&shared.best, result);
  }
  if (threadIdx.x == 0) shared.winner = ~0u;
  __syncthreads();
  if (result == shared.best) atomicMin(&shared.winner, name);
  __syncthreads();
  return shared.winner;
}

// The k-th largest of the groups' maxima. PARTS neighbouring threads count those above each.
TW_DEVICE float find_bound(int k) {
  const int group = threadIdx.x / PARTS, part = threadIdx.x % PARTS;
  float own = shared.maxima[group];
#pragma unroll
  for (int member = 1; member < PARTS; ++member) {
    own = fmaxf(own, shared.maxima[member * GROUPS + group]);  // far apart, since likely tokens are often near
  }
  if (part == 0) shared.group_maxima[group] = own;
  __syncthreads();
  int above = 0;
#pragma unroll
  for (int i = 0; i < GROUPS / 4 / PARTS; ++i) {
    const float4 others = reinterpret_cast<const float4*>(shared.group_maxima)[i * PARTS + part];
    above += (others.x > own) + (others.y > own) + (others.z > own) + (others.w > own);
  }
#pragma unroll
  for (int distance = 1; distance < PARTS; distance *= 2) {
    above += __shfl_xor_sync(ALL_LANES, above, distance);
  }
  if (part == 0 && above < k) atomicMax(&shared.last_place, above * GROUPS + group);
  __syncthreads();
  return fmaxf(shared.group_maxima[shared.last_place % GROUPS], LOWEST_FLOAT);  // minus infinity weighs nothing
}

// Lists at least the k largest logits and their ties. Returns how many, or 0 if they overflow or the row has a NaN.
TW_DEVICE int list_likeliest(const Logit* row, int length, int k) {
  const int head = -u32(reinterpret_cast<u64>(row)) % sizeof(Chunk) / sizeof(Logit), chunks = (length - head) / WIDTH;
  const Chunk* const body = reinterpret_cast<const Chunk*>(row + head);
  const int loose_column = threadIdx.x < head ? threadIdx.x : threadIdx.x + chunks * WIDTH;  // in no whole chunk
  const float loose = loose_column < length ? row[loose_column].widened() : minus_infinity();
  float maximum = loose;
  for (int first = threadIdx.x; first < chunks; first += AT_ONCE * THREADS) {
    Chunk loaded[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      loaded[i] = body[first + i * THREADS < chunks ? first + i * THREADS : first];
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE * WIDTH; ++i) {
      maximum = max_or_nan(maximum, loaded[i / WIDTH].at[i % WIDTH].widened());
    }
  }
  shared.maxima[threadIdx.x] = maximum;
  if (threadIdx.x == 0) shared.holder_count = shared.count = shared.last_place = 0;
  if (__syncthreads_or(!(maximum < -minus_infinity()))) return 0;

  const float bound = find_bound(k);
  const auto list = [&](float logit, int column) {
    if (logit >= bound) {
      if (const int slot = atomicAdd(&shared.count, 1); slot < THREADS) shared.listed[slot] = {logit, column};
    }
  };
  list(loose, loose_column);
  if (maximum >= bound) shared.holders[atomicAdd(&shared.holder_count, 1)] = threadIdx.x;
  __syncthreads();
  for (int holder = threadIdx.x / WARP_SIZE; holder < shared.holder_count; holder += THREADS / WARP_SIZE) {
    for (int n = shared.holders[holder] + threadIdx.x % WARP_SIZE * THREADS; n < chunks; n += WARP_SIZE * THREADS) {
      const Chunk chunk = body[n];
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) {
        list(chunk.at[i].widened(), head + n * WIDTH + i);
      }
    }
  }
  __syncthreads();
  return shared.count <= THREADS ? shared.count : 0;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    sample_shortlist(const Logit* logits, i64* out, const CONFIG_SEEDS* seeds, const CONFIG_OFFSETS* offsets,
                     const float* temperatures, const CONFIG_TOP_KS* top_ks, const float* top_ps, const float* min_ps,
                     Problem problem) {
  const int row = blockIdx.x, rank = threadIdx.x;
  const i64 k = top_ks ? top_ks[row] : problem.top_k;
  const float temperature = temperatures ? temperatures[row] : problem.temperature;
  const float top_p = top_ps ? top_ps[row] : problem.top_p, min_p = min_ps ? min_ps[row] : problem.min_p;
  const u64 seed = seeds[row], offset = offsets ? offsets[row] : 0;
  const bool in_range = temperature >= float(CONFIG_COLDEST) && top_p >= 0 && top_p <= 1 && min_p >= 0 && min_p <= 1;
  int count =
      in_range && k > 0 && k <= LARGEST_K ? list_likeliest(logits + row * problem.row_stride, problem.length, k) : 0;
  if (count == 0) {
    if (rank == 0) out[row] = -1;
    return;
  }

  const bool is_listed = rank < count;
  if (is_listed) {
    const Token own = shared.listed[rank];
    int place = 0;
#pragma unroll 4
    for (int i = 0; i < count; ++i) {
      const Token other = shared.listed[i];
      place += other.logit > own.logit || (other.logit == own.logit && other.column < own.column);
    }
    shared.sorted[place] = own;
  }
  __syncthreads();

  const Token own = shared.sorted[min(rank, count - 1)];
  const float largest = shared.sorted[0].logit, lowest = shared.sorted[min(int(k), count) - 1].logit;
  const float scale = LOG2_E / fminf(temperature, CONFIG_HOTTEST);
  const float floor = min_p > 0 ? fmaxf(lowest, largest + log2f(min_p) / scale) : lowest;
  const Entrant entrant = {fast_exp2((own.logit - largest) * scale), own.column % LANES};
  shared.entrants[rank] = entrant;
  const int survivors = __syncthreads_count(is_listed && own.logit >= lowest);
  count = __syncthreads_count(is_listed && own.logit >= floor);
  if (rank < survivors) {
    float ahead = 0;
#pragma unroll 4
    for (int i = 0; i < rank; ++i) {
      ahead += shared.entrants[i].weight;
    }
    shared.ahead[rank] = ahead;
  }
  __syncthreads();
  const float enough = top_p * (shared.ahead[survivors - 1] + shared.entrants[survivors - 1].weight);

  const u64 state = mix(mix(seed) + offset * GOLDEN);
  for (int attempt = 0;; ++attempt) {  // among the first `count`
    float lane_weight = 0;
    if (rank < count) {
#pragma unroll 4
      for (int i = 0; i < count; ++i) {
        const Entrant other = shared.entrants[i];
        lane_weight += other.lane == entrant.lane ? other.weight : 0;
      }
    }
    const int lane = race(lane_weight, entrant.lane, entrant.lane, state, 2 * attempt);
    const u32 place = own.column / LANES;
    const float weight = rank < count && entrant.lane == lane ? entrant.weight : 0;
    count = race(weight, place, place * THREADS + rank, state, 2 * attempt + 1) % THREADS;
    if (top_p == 1 || count == 0 || shared.ahead[count] < enough) break;
  }
  if (rank == count) out[row] = own.column;
}
