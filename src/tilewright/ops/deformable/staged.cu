// Deformable attention forward, with TMA fetching each point's 2 x 2 pixels and filling in the zeros at the borders.
//
// A warp takes QUERIES (query, head) pairs through all their points, one point of each to a stage. The stages and
// their barriers are the warp's own, so no warp waits for another.
#include <tilewright/tma.cuh>

#include "sampling.cuh"

using namespace tw;
using namespace tw::deformable;

constexpr int STAGES = CONFIG_STAGES;
constexpr int WARPS = CONFIG_WARPS;
constexpr int QUERIES = CONFIG_QUERIES_PER_WARP;
constexpr int STEPS = LEVELS * POINTS;
constexpr int CHUNK_CHANNELS = 16 / sizeof(Value);
constexpr int CHUNKS = CHANNELS / CHUNK_CHANNELS;
constexpr int SHARES = (QUERIES * CHUNKS + WARP_SIZE - 1) / WARP_SIZE;  // chunks of the output to a lane

struct alignas(16) Chunk {
  Value at[CHUNK_CHANNELS];
};
using Stage = Chunk[QUERIES][4][CHUNKS];
static_assert(WARPS * STAGES * (sizeof(Stage) + sizeof(Barrier)) == CONFIG_SHARED_BYTES, "budget.py disagrees");
extern __shared__ __align__(128) Stage all_stages[];  // followed by the barriers

struct Maps {
  TensorMap of[LEVELS];  // each (batch, height, width, heads, channels)
};

extern "C" __global__ void __launch_bounds__(WARPS* WARP_SIZE)
    deformable_staged(const __grid_constant__ Maps maps, const __grid_constant__ Shapes shapes, const Point* locations,
                      const Weight* weights, Chunk* out, i64 count, int queries, int heads) {
  const int warp = uniform(threadIdx.x / WARP_SIZE);
  const int lane = threadIdx.x % WARP_SIZE;
  Stage* const stages = all_stages + warp * STAGES;
  Barrier* const loaded = reinterpret_cast<Barrier*>(all_stages + WARPS * STAGES) + warp * STAGES;
  const i64 first = (i64(blockIdx.x) * WARPS + warp) * QUERIES;
  if (first >= count) return;
  const int present = min(i64(QUERIES), count - first);
  locations += first * STEPS;
  weights += first * STEPS;
  if (lane == 0) {
    for (int stage = 0; stage < STAGES; ++stage) {
      loaded[stage].init(present);
    }
    fence_barrier_init();
  }

  const int batch = (first + lane) / heads / queries;
  const int head = (first + lane) % heads;
  const auto load = [&](int step) {
    store_fence();  // or TMA could overwrite the stage ahead of this lane's reads
    __syncwarp();   // the barriers are ready, and every lane has read what the stage held
    if (lane >= present || step >= STEPS) return;
    const Cell cell = Cell::around(locations[lane * STEPS + step], shapes.of[step / POINTS]);
    Barrier& done = loaded[step % STAGES];
    done.arrive_expecting(sizeof(Stage) / QUERIES);
    tma_load(stages[step % STAGES][lane], maps.of[step / POINTS], Coord<5>{batch, cell.y, cell.x, head, 0}, done);
  };

  float sums[SHARES][CHUNK_CHANNELS] = {};
  for (int step = 0; step < STAGES; ++step) {
    load(step);
  }
  for (int step = 0; step < STEPS; ++step) {
    loaded[step % STAGES].wait(step / STAGES % 2);
#pragma unroll
    for (int share = 0; share < SHARES; ++share) {
      const int query = (share * WARP_SIZE + lane) / CHUNKS;
      if (query >= present) continue;
      const Cell cell = Cell::around(locations[query * STEPS + step], shapes.of[step / POINTS]);
      const float weight = weights[query * STEPS + step].widened();
#pragma unroll
      for (int corner = 0; corner < 4; ++corner) {
        const Chunk pixel = stages[step % STAGES][query][corner][(share * WARP_SIZE + lane) % CHUNKS];
        const float part =
            weight * (corner / 2 ? cell.down : 1.f - cell.down) * (corner % 2 ? cell.right : 1.f - cell.right);
#pragma unroll
        for (int i = 0; i < CHUNK_CHANNELS; ++i) {
          sums[share][i] = fmaf(part, pixel.at[i].widened(), sums[share][i]);
        }
      }
    }
    load(step + STAGES);
  }

#pragma unroll
  for (int share = 0; share < SHARES; ++share) {
    Chunk result;
#pragma unroll
    for (int i = 0; i < CHUNK_CHANNELS; ++i) {
      result.at[i] = Value::rounded(sums[share][i]);
    }
    if (share * WARP_SIZE + lane < present * CHUNKS) out[first * CHUNKS + share * WARP_SIZE + lane] = result;
  }
}
