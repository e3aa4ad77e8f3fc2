// A block owns a run of one level's slots in shared memory, where an atomic exchange is cheap. It looks through all of
// one head's points on that level, and puts those that belong to the run at the front of their chains.
#include "lists.cuh"

using namespace tw;
using namespace tw::deformable;

constexpr int THREADS = CONFIG_THREADS;
constexpr int LONGEST_RUN = CONFIG_LONGEST_RUN;
constexpr int AT_ONCE = 4;  // points that a thread loads before it uses one

// Folds a pair of pixels that hangs over an edge into the one that is on the map.
TW_DEVICE void keep_on_map(int first, float& share, float& weight, int size) {
  if (first >= 0 && first + 1 < size) return;
  weight *= first < 0 ? share : 1.f - share;
  share = 0.f;
}

// Shapes on the GPU may hold anything. The forward kernel reports wrong ones; here they only must not overrun `value`.
TW_DEVICE Level level_after(const Level& previous, int index, const Problem& problem, const i64* device_shapes,
                            const Shapes& shapes) {
  Level level = {previous.first_slot + previous.slots(), 0, previous.start + previous.pixels};
  const int pixels_left = problem.pixels - level.start;
  if (index == LEVELS) {
    level.pixels = pixels_left;
    return level;
  }
  level.shape = shapes.of[index];
  if (device_shapes) {
    const u64 height = device_shapes[2 * index];
    const u64 width = device_shapes[2 * index + 1];
    const bool fits = max(height, width) <= problem.pixels && height * width <= pixels_left;
    level.shape = fits ? Shape{int(height), int(width)} : Shape{};
  }
  level.pixels = level.shape.height * level.shape.width;
#pragma unroll
  for (int chains = 1; chains < MOST_CHAINS; chains *= 2) {
    level.chains_log2 += i64(level.pixels) * problem.chain_length * chains < problem.queries * POINTS;
  }
  return level;
}

struct Run {
  Level level;
  int level_index;
  int first, count;  // among the level's slots; no count for a block to spare
};

TW_DEVICE Run find_run(int index, const Problem& problem, const i64* device_shapes, const Shapes& shapes,
                       Level* levels) {
  Level level = {};
  Run run = {};
  for (int i = 0; i <= LEVELS; ++i) {
    level = level_after(level, i, problem, device_shapes, shapes);
    if (blockIdx.x == 0) levels[i] = level;
    const int runs = max(ceil_div(level.slots(), LONGEST_RUN), 1);
    const int length = ceil_div(level.slots(), runs);
    if (i < LEVELS && index >= 0 && index < runs)
      run = {level, i, index * length, min(length, level.slots() - index * length)};
    index -= runs;
  }
  return run;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    deformable_link(const Point* __restrict__ locations, const Weight* __restrict__ weights, Link* links, u32* fronts,
                    Level* levels, const i64* device_shapes,  // (levels, 2), or null for `shapes`
                    const __grid_constant__ Shapes shapes, const __grid_constant__ Problem problem, int runs_per_head) {
  __shared__ u32 own_fronts[LONGEST_RUN];
  __shared__ Run found;
  if (threadIdx.x == 0) found = find_run(blockIdx.x % runs_per_head, problem, device_shapes, shapes, levels);
  for (int slot = threadIdx.x; slot < LONGEST_RUN; slot += THREADS) {
    own_fronts[slot] = 0;
  }
  __syncthreads();
  const Run run = found;
  if (run.count <= 0) return;

  const Shape shape = run.level.shape;
  const u32 batch_head = blockIdx.x / runs_per_head;
  const i64 first_row = i64(batch_head / problem.heads) * problem.queries * problem.heads + batch_head % problem.heads;
  const u32 points = problem.queries * POINTS;
  locations += (first_row * LEVELS + run.level_index) * POINTS;
  weights += (first_row * LEVELS + run.level_index) * POINTS;
  links += (i64(batch_head) * LEVELS + run.level_index) * points;
  for (u32 first = threadIdx.x; first < points; first += AT_ONCE * THREADS) {
    Point at[AT_ONCE];
    Weight given[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const u32 point = min(first + i * THREADS, points - 1);
      const u32 place = point / POINTS * problem.heads * (LEVELS * POINTS) + point % POINTS;
      at[i] = locations[place];
      given[i] = weights[place];
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const u32 point = first + i * THREADS;
      Cell cell = Cell::around(at[i], shape);
      const u32 pixel = max(cell.y, 0) * shape.width + max(cell.x, 0);
      const u32 chain = point & ((1 << run.level.chains_log2) - 1);
      const u32 slot = (pixel << run.level.chains_log2) + chain - run.first;
      if (point >= points || cell.x == Cell::OUTSIDE || slot >= run.count) continue;
      float weight = given[i].widened();
      keep_on_map(cell.x, cell.right, weight, shape.width);
      keep_on_map(cell.y, cell.down, weight, shape.height);
      links[point] = {atomicExch(&own_fronts[slot], point + 1), weight, cell.right, cell.down};
    }
  }
  __syncthreads();

  fronts += i64(batch_head) * problem.slots + run.level.first_slot + run.first;
  for (int slot = threadIdx.x; slot < run.count; slot += THREADS) {
    fronts[slot] = own_fronts[slot];
  }
}
