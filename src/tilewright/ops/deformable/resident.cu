// Deformable attention forward for many queries, with one head's small levels resident in shared memory.
//
// A direct gather is bound by L2. So a block keeps the image's last pixels, as many as fit, and then takes a long run
// of queries. A quad of lanes shares a query: each lane sums 16 bytes of channels, and locates a quarter of the points.
// Shared memory is written before the one __syncthreads, and only read after it.
#include <tilewright/detail/async_copy.cuh>

#include "sampling.cuh"

using namespace tw;
using namespace tw::deformable;

constexpr int THREADS = CONFIG_THREADS;
constexpr int HEADS = CONFIG_HEADS;
constexpr int QUAD = 4;
constexpr int CHUNK_CHANNELS = CHUNK_BYTES / sizeof(Value);
constexpr int PIXEL_CHUNKS = HEADS * CHANNELS / CHUNK_CHANNELS;
constexpr int STEPS = LEVELS * POINTS;
constexpr int OWN_STEPS = ceil_div(STEPS, QUAD);
constexpr int AT_ONCE = 2;  // points whose pixels a lane loads before it uses one

struct Problem {
  int queries, pixels;
  int first_kept;  // of the pixels
  int run;         // queries to a block
};

struct Level {
  Shape shape;
  int start;
};

struct Channels {
  Value at[CHUNK_CHANNELS];
};

extern __shared__ Chunk kept[][QUAD];  // followed by a pixel of zeros

// A point's four pixels. One that is off the map is read from its neighbour's place, since a masked load costs more.
struct Sample {
  int pixel;
  int steps;           // to the next column in the low byte, and to the next row above that
  float upper, lower;  // the rows' weights
  float second;        // the share of the next column

  // Two quads read shared memory together. If one starts at an even pixel and one at an odd, their banks differ.
  static TW_DEVICE Sample of(Point point, float weight, Level level, int zeros, int parity) {
    const Cell cell = Cell::around(point, level.shape);
    if (cell.x == Cell::OUTSIDE) return {zeros};
    const bool left = cell.x >= 0, right = cell.x + 1 < level.shape.width;
    const bool top = cell.y >= 0, bottom = cell.y + 1 < level.shape.height;
    const int pixel = level.start + max(cell.y, 0) * level.shape.width + max(cell.x, 0);
    const bool both = left && right, backwards = both && (pixel ^ parity) & 1;
    weight *= both ? 1.f : left ? 1.f - cell.right : cell.right;
    return {pixel + backwards, (top && bottom ? level.shape.width << 8 : 0) | (backwards ? 0xff : both),
            top ? weight * (1.f - cell.down) : 0.f, bottom ? weight * cell.down : 0.f,
            backwards ? 1.f - cell.right : cell.right};
  }

  TW_DEVICE Sample in_lane(int lane) const {
    return {__shfl_sync(ALL_LANES, pixel, lane, QUAD), __shfl_sync(ALL_LANES, steps, lane, QUAD),
            __shfl_sync(ALL_LANES, upper, lane, QUAD), __shfl_sync(ALL_LANES, lower, lane, QUAD),
            __shfl_sync(ALL_LANES, second, lane, QUAD)};
  }

  TW_DEVICE int place(int corner) const {
    return pixel + corner % 2 * static_cast<signed char>(steps) + corner / 2 * (steps >> 8);
  }
  TW_DEVICE float weight(int corner) const {
    const float row = corner / 2 ? lower : upper;
    return corner % 2 ? row * second : fmaf(-row, second, row);
  }
};

TW_DEVICE constexpr int widest_load(int bytes) { return bytes % CHUNK_BYTES ? bytes & -bytes : CHUNK_BYTES; }

// A lane's part of a query's locations or weights, in as few loads as their alignment allows.
template <class T>
struct alignas(STEPS % QUAD ? sizeof(T) : widest_load(OWN_STEPS * sizeof(T))) Own {
  T at[OWN_STEPS];

  static TW_DEVICE Own load(const T* all, int lane) {
    if constexpr (STEPS % QUAD == 0) {
      return reinterpret_cast<const Own*>(all)[lane];
    } else {
      Own own;
#pragma unroll
      for (int i = 0; i < OWN_STEPS; ++i) {
        own.at[i] = all[min(lane * OWN_STEPS + i, STEPS - 1)];
      }
      return own;
    }
  }
};

// From shared or global memory, as each lane's address has it.
TW_DEVICE Channels load_anywhere(const Chunk* base, int pixel, int stride) {
  Chunk chunk;
  asm volatile("{.reg .u64 a; mad.wide.s32 a, %5, %6, %4; ld.v4.u32 {%0, %1, %2, %3}, [a];}"
               : "=r"(chunk.words[0]), "=r"(chunk.words[1]), "=r"(chunk.words[2]), "=r"(chunk.words[3])
               : "l"(base), "r"(pixel), "r"(stride));
  return bit_cast<Channels>(chunk);
}

// Shapes on the GPU may hold anything. No point lies on a level that is empty, or that would overrun `value`.
TW_DEVICE void list_levels(Level* levels, const i64* device_shapes, const Shapes& shapes, int pixels, int* fault) {
  int start = 0;
#pragma unroll
  for (int i = 0; i < LEVELS; ++i) {
    const i64 height = device_shapes ? device_shapes[2 * i] : shapes.of[i].height;
    const i64 width = device_shapes ? device_shapes[2 * i + 1] : shapes.of[i].width;
    const bool counts = min(height, width) > 0 && max(height, width) <= pixels && height * width <= pixels - start;
    if (!counts && min(height, width) != 0) *fault = 1;
    levels[i] = {counts ? Shape{int(height), int(width)} : Shape{-1, -1}, start};
    start += counts ? height * width : 0;
  }
  if (start != pixels) *fault = 1;
}

// The grid is (64-byte slices of all heads' channels, runs of queries, images).
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    deformable_resident(const Chunk* value, const Point* locations, const Weight* weights, Chunk* out, int* fault,
                        const i64* device_shapes, const __grid_constant__ Shapes shapes, Problem problem) {
  __shared__ Level levels[LEVELS];
  const int lane = threadIdx.x % QUAD, quad = threadIdx.x / QUAD;
  const int chunk = blockIdx.x * QUAD + lane, head = blockIdx.x / (PIXEL_CHUNKS / QUAD / HEADS);
  const Chunk* const far = opaque(value + i64(blockIdx.z) * problem.pixels * PIXEL_CHUNKS + chunk);
  const Chunk* const near = opaque(&kept[-problem.first_kept][lane]);

#pragma unroll 1
  for (int pixel = problem.first_kept + quad; pixel <= problem.pixels; pixel += THREADS / QUAD) {
    const Chunk* source = far + i64(min(pixel, problem.pixels - 1)) * PIXEL_CHUNKS;
    copy_chunk<true>(&kept[pixel - problem.first_kept][lane], source, pixel < problem.pixels);
  }
  if (threadIdx.x == 0) list_levels(levels, device_shapes, shapes, problem.pixels, fault);
  wait_for_copies<true>();

  const int first = blockIdx.y * problem.run, end = min(first + problem.run, problem.queries);
  for (int leader = uniform(first + quad); leader < end; leader += THREADS / QUAD) {
    const int query = leader + quad % (WARP_SIZE / QUAD);
    const i64 row = i64(blockIdx.z) * problem.queries + min(query, end - 1);  // quads to spare repeat the last
    const auto points = Own<Point>::load(locations + (row * HEADS + head) * STEPS, lane);
    const auto shares = Own<Weight>::load(weights + (row * HEADS + head) * STEPS, lane);
    float sums[CHUNK_CHANNELS] = {};
#pragma unroll
    for (int i = 0; i < OWN_STEPS; ++i) {
      const int step = lane * OWN_STEPS + (POINTS % OWN_STEPS ? i : 0);  // or one on the same level
      const Level level = levels[min(step / POINTS, LEVELS - 1)];
      const Sample own = Sample::of(points.at[i], shares.at[i].widened(), level, problem.pixels, quad);
#pragma unroll
      for (int first_owner = 0; first_owner < QUAD; first_owner += AT_ONCE) {
        const int count = clamp(ceil_div(STEPS - i, OWN_STEPS) - first_owner, 0, AT_ONCE);
        Sample samples[AT_ONCE];
        Channels pixels[AT_ONCE][4];
#pragma unroll
        for (int n = 0; n < count; ++n) {
          samples[n] = own.in_lane(first_owner + n);
          const bool is_kept = samples[n].pixel > problem.first_kept;
          const int stride = (is_kept ? QUAD : PIXEL_CHUNKS) * CHUNK_BYTES;
#pragma unroll
          for (int corner = 0; corner < 4; ++corner) {
            pixels[n][corner] = load_anywhere(is_kept ? near : far, samples[n].place(corner), stride);
          }
        }
#pragma unroll
        for (int corner = 0; corner < 4 * count; ++corner) {
          const float weight = samples[corner / 4].weight(corner % 4);
#pragma unroll
          for (int channel = 0; channel < CHUNK_CHANNELS; ++channel) {
            sums[channel] = fmaf(weight, pixels[corner / 4][corner % 4].at[channel].widened(), sums[channel]);
          }
        }
      }
    }
    Channels result;
#pragma unroll
    for (int channel = 0; channel < CHUNK_CHANNELS; ++channel) {
      result.at[channel] = Value::rounded(sums[channel]);
    }
    if (query < end) __stcs(reinterpret_cast<uint4*>(out + row * PIXEL_CHUNKS + chunk), bit_cast<uint4>(result));
  }
}
