// A few lanes take a slot, and walk its chain beside the three that its neighbours above and to the left have in the
// same place. The slots of a pixel then add up their float32 sums. See lists.cuh.
#include "lists.cuh"

using namespace tw;
using namespace tw::deformable;

constexpr int THREADS = CONFIG_THREADS;
constexpr int CHUNK_CHANNELS = CONFIG_CHUNK_CHANNELS;
constexpr int CHUNKS = CHANNELS / CHUNK_CHANNELS;
constexpr int CHUNK_GROUPS = (CHUNKS + LANES - 1) / LANES;
constexpr int CORNERS = 4;
// How many chains are walked side by side. More hide more latency, but idle where most chains are empty.
constexpr int WAYS = CONFIG_WAYS;
constexpr int CORNERS_PER_WAY = CORNERS / WAYS;

struct alignas(CHUNK_CHANNELS * sizeof(Value) < 16 ? CHUNK_CHANNELS * sizeof(Value) : 16) Chunk {
  Value at[CHUNK_CHANNELS];
};

TW_DEVICE void walk(u32 (&points)[CORNERS], const Link* links, const char* rows, u32 row_bytes,
                    float (&sums)[CHUNK_CHANNELS]) {
  __builtin_assume(__isGlobal(links));
  __builtin_assume(__isGlobal(rows));
  while (points[0] | points[1] | points[2] | points[3]) {
    u32 point[WAYS] = {};
    int corner[WAYS];
    Link link[WAYS];
    Chunk incoming[WAYS];
#pragma unroll
    for (int way = 0; way < WAYS; ++way) {  // all the loads go out before the first is needed
#pragma unroll
      for (int i = way * CORNERS_PER_WAY; i < (way + 1) * CORNERS_PER_WAY; ++i) {
        corner[way] = point[way] ? corner[way] : i;
        point[way] = point[way] ? point[way] : points[i];
      }
      if (point[way]) {
        link[way] = links[point[way] - 1];
        incoming[way] = *reinterpret_cast<const Chunk*>(rows + u64((point[way] - 1) / POINTS) * row_bytes);
      }
    }
#pragma unroll
    for (int way = 0; way < WAYS; ++way) {
      if (!point[way]) continue;
#pragma unroll
      for (int i = way * CORNERS_PER_WAY; i < (way + 1) * CORNERS_PER_WAY; ++i) {
        points[i] = corner[way] == i ? link[way].next : points[i];
      }
      const float share = (corner[way] & 2 ? link[way].down : 1.f - link[way].down) *
                          (corner[way] & 1 ? link[way].right : 1.f - link[way].right);
      if (share == 0.f) continue;
#pragma unroll
      for (int i = 0; i < CHUNK_CHANNELS; ++i) {
        sums[i] = fmaf(share * link[way].weight, incoming[way].at[i].widened(), sums[i]);
      }
    }
  }
}

// The grid is (slots, heads and channels, batch): one head at a time, which keeps its links in L2.
extern "C" __global__ void __launch_bounds__(THREADS, CONFIG_BLOCKS)
    deformable_collect(const Chunk* __restrict__ out_gradient, const Link* __restrict__ links,
                       const u32* __restrict__ fronts, const Level* __restrict__ levels, Chunk* gradient,
                       const __grid_constant__ Problem problem) {
  // From the last slot back, since the small levels have the longest chains.
  const int slot = (gridDim.x - 1 - blockIdx.x) * (THREADS / LANES) + threadIdx.x / LANES;
  int index = 0;
#pragma unroll
  for (int i = 1; i <= LEVELS; ++i) {
    index += slot >= levels[i].first_slot;
  }
  const Level level = levels[index];
  const int pixel = (slot - level.first_slot) >> level.chains_log2;
  const u32 head = blockIdx.y / CHUNK_GROUPS;
  const u32 chunk = blockIdx.y % CHUNK_GROUPS * LANES + threadIdx.x % LANES;
  const bool exists = chunk < CHUNKS && pixel < level.pixels;
  if (!__any_sync(ALL_LANES, exists)) return;

  // At the start of a row, the pixel "to the left" ends the row above, and gives its right neighbour a share of 0.
  const u32 batch_head = blockIdx.z * problem.heads + head;
  fronts += u64(batch_head) * u32(problem.slots) + slot;
  u32 points[CORNERS];
#pragma unroll
  for (int corner = 0; corner < CORNERS; ++corner) {
    const int back = corner / 2 * level.shape.width + corner % 2;
    points[corner] = exists && index < LEVELS && back <= pixel ? fronts[-(back << level.chains_log2)] : 0;
  }

  const u32 row_chunks = problem.heads * CHUNKS;
  const u32 in_row = head * CHUNKS + chunk;
  out_gradient += u64(blockIdx.z) * u32(problem.queries) * row_chunks + in_row;
  links += u64(batch_head * LEVELS + index) * u32(problem.queries * POINTS);
  float sums[CHUNK_CHANNELS] = {};
  walk(points, opaque(links), reinterpret_cast<const char*>(opaque(out_gradient)), row_chunks * sizeof(Chunk), sums);

  for (int distance = LANES; distance < LANES << level.chains_log2; distance *= 2) {
#pragma unroll
    for (float& sum : sums) {
      sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    }
  }
  if (!exists || (slot & ((1 << level.chains_log2) - 1)) != 0) return;
  Chunk result;
#pragma unroll
  for (int i = 0; i < CHUNK_CHANNELS; ++i) {
    result.at[i] = Value::rounded(sums[i]);
  }
  gradient[(u64(blockIdx.z) * u32(problem.pixels) + level.start + pixel) * row_chunks + in_row] = result;
}
