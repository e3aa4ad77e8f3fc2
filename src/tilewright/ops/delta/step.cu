// A block takes one head of one sequence through its tokens, with the head's state in registers.
//
// A warp owns whole columns of the state, so the rule's sums need only shuffles. For the convolution, each thread owns
// a few of the head's channels of q, k and v. `convolved` is written before a token's first barrier and read between
// the two; `results`, `squares` and `is_last` are written between them and read after the second.
#include <tilewright/detail/numeric.cuh>
#include <tilewright/detail/threads.cuh>

using namespace tw;

using Element = CONFIG_QKV;
using Index = CONFIG_INDEX;
constexpr int KEY_HEADS = CONFIG_KEY_HEADS;
constexpr int GROUP = CONFIG_GROUP;  // heads that share a key head
constexpr int DIM = CONFIG_DIM;
constexpr int V_DIM = CONFIG_V_DIM;
constexpr int WIDTH = CONFIG_WIDTH;
constexpr int THREADS = CONFIG_THREADS;
constexpr bool IS_DENSE = CONFIG_IS_DENSE;  // a head's state is contiguous, in aligned runs
constexpr bool IN_MODEL = CONFIG_IN_MODEL;  // where no running kernel writes the states, the slots or the weights
constexpr float UNIT_EPS = CONFIG_UNIT_EPS;

constexpr int RUN = 4;  // a lane holds runs of so many rows, of so many columns
constexpr int COLUMN_LANES = CONFIG_COLUMN_LANES;
constexpr int ROW_STEP = WARP_SIZE / COLUMN_LANES * RUN;
constexpr int RUNS = (DIM + ROW_STEP - 1) / ROW_STEP;
constexpr int PADDED_DIM = RUNS * ROW_STEP;
constexpr int OWN_CHANNELS = (2 * PADDED_DIM + V_DIM + THREADS - 1) / THREADS;
constexpr u32 NO_TICKET = GROUP;

struct Strides {
  i64 qkv[2], z[3], a[2], b[2], state[4], conv_state[3], conv_weight[2], A_log[1], dt_bias[1], norm_weight[1];
};

// What a thread reads of a token.
struct Token {
  Element channels[OWN_CHANNELS], gate;
  CONFIG_A a;
  CONFIG_B b;
  Index target;
};

// The channel of `qkv` for this place among a head's padded q, its padded k, and its v. Negative for padding.
TW_DEVICE int channel_at(int place, int head) {
  if (place >= 2 * PADDED_DIM) {
    const int column = place - 2 * PADDED_DIM;
    return column < V_DIM ? 2 * KEY_HEADS * DIM + head * V_DIM + column : -1;
  }
  const int row = place % PADDED_DIM;
  return row < DIM ? (place / PADDED_DIM * KEY_HEADS + head / GROUP) * DIM + row : -1;
}

TW_DEVICE float sigmoid(float x) { return __fdividef(1.f, 1.f + expf(-x)); }

// Over the lanes that differ only in the bits from `first` up to `stop`.
TW_DEVICE float sum_over_lanes(float value, int first, int stop) {
#pragma unroll
  for (int bit = first; bit < stop; bit *= 2)
    value += __shfl_xor_sync(ALL_LANES, value, bit);
  return value;
}

// A lane's part of a head's state.
struct State {
  float values[RUNS * RUN][RUN] = {};
  const int first_row = threadIdx.x % WARP_SIZE / COLUMN_LANES * RUN;
  const int column = (threadIdx.x / WARP_SIZE * COLUMN_LANES + threadIdx.x % COLUMN_LANES) * RUN;

  TW_DEVICE int row(int i) const { return first_row + i / RUN * ROW_STEP + i % RUN; }

  template <bool STORE>
  TW_DEVICE void move(float* head, const Strides& strides) {
#pragma unroll
    for (int i = 0; i < RUNS * RUN; ++i) {
      if ((DIM < PADDED_DIM && row(i) >= DIM) || column >= V_DIM) continue;
      float (&own)[RUN] = values[i];
      if constexpr (IS_DENSE) {
        float4* saved = reinterpret_cast<float4*>(head + row(i) * V_DIM + column);
        if constexpr (STORE) {
          *saved = {own[0], own[1], own[2], own[3]};
        } else {
          const float4 run = *saved;
          own[0] = run.x, own[1] = run.y, own[2] = run.z, own[3] = run.w;
        }
      } else {
#pragma unroll
        for (int j = 0; j < RUN; ++j) {
          float& saved = head[row(i) * strides.state[2] + (column + j) * strides.state[3]];
          if (column + j < V_DIM) (STORE ? saved : own[j]) = STORE ? own[j] : saved;
        }
      }
    }
  }

  // Takes in a token, and gives this lane's columns of its output. q and k are normalized here.
  TW_DEVICE void advance(const float* q, const float* k, const float* v, float decay, float beta, float (&out)[RUN]) {
    float predicted[RUN] = {}, recalled[RUN] = {}, kk = 0.f, qq = 0.f, qk = 0.f;
#pragma unroll
    for (int i = 0; i < RUNS * RUN; ++i) {
      const float query = q[row(i)], key = k[row(i)];
      kk += key * key;
      qq += query * query;
      qk += query * key;
#pragma unroll
      for (int j = 0; j < RUN; ++j) {
        predicted[j] += key * values[i][j];
        recalled[j] += query * values[i][j];
      }
    }
    const auto total = [](float part) { return sum_over_lanes(part, COLUMN_LANES, WARP_SIZE); };
    const float key_factor = rsqrtf(total(kk) + UNIT_EPS), query_factor = rsqrtf((total(qq) + UNIT_EPS) * DIM);
    qk = total(qk);
#pragma unroll
    for (int j = 0; j < RUN; ++j) {
      const float value = column + j < V_DIM ? v[column + j] : 0.f;
      const float update = beta * (value - decay * key_factor * total(predicted[j])) * key_factor;
      out[j] = query_factor * (decay * total(recalled[j]) + qk * update);
#pragma unroll
      for (int i = 0; i < RUNS * RUN; ++i)
        values[i][j] = decay * values[i][j] + k[row(i)] * update;
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, CONFIG_BLOCKS)
    delta_step(Element* out, Element* qkv, Element* z, CONFIG_A* a, CONFIG_B* b, float* states, Element* conv_states,
               CONFIG_CONV_WEIGHT* conv_weight, CONFIG_A_LOG* A_log, CONFIG_DT_BIAS* dt_bias,
               CONFIG_NORM_WEIGHT* norm_weight, Index* sources, Index* targets, u32* tickets, int* fault,
               Strides strides, int depth, int slots, float eps) {
  __shared__ alignas(16) float convolved[OWN_CHANNELS * THREADS];
  __shared__ float results[THREADS], squares[THREADS / WARP_SIZE];
  __shared__ bool is_last;
#if __CUDA_ARCH__ >= 900
  let_next_kernel_start();
  if (!IN_MODEL) wait_for_previous_kernel();
#endif
  const int thread = threadIdx.x, sequence = blockIdx.x / (KEY_HEADS * GROUP), head = blockIdx.x % (KEY_HEADS * GROUP);
  const int column = min(thread, V_DIM - 1);
  const Index source = sources ? sources[sequence] : sequence;
  const bool has_past = source >= 0 && source < slots;
  if (source >= slots) *fault = 1;

  State state;
  if (has_past) state.move<false>(states + source * strides.state[0] + head * strides.state[1], strides);
  const auto past_of = [&](i64 slot, int channel, int tap) -> Element& {
    return conv_states[slot * strides.conv_state[0] + channel * strides.conv_state[1] + tap * strides.conv_state[2]];
  };
  float past[OWN_CHANNELS][WIDTH] = {}, weights[OWN_CHANNELS][WIDTH] = {};
#pragma unroll
  for (int i = 0; i < OWN_CHANNELS; ++i) {
    const int channel = channel_at(i * THREADS + thread, head);
#pragma unroll
    for (int tap = 0; tap < WIDTH; ++tap) {
      if (channel < 0) continue;
      weights[i][tap] = conv_weight[channel * strides.conv_weight[0] + tap * strides.conv_weight[1]].widened();
      if (has_past) past[i][tap] = past_of(source, channel, tap).widened();
    }
  }
  const float decay_rate = expf(A_log[head * strides.A_log[0]].widened());
  const float bias = dt_bias[head * strides.dt_bias[0]].widened();
  const float norm = norm_weight[column * strides.norm_weight[0]].widened();
#if __CUDA_ARCH__ >= 900
  if (IN_MODEL) wait_for_previous_kernel();
#endif

  const auto read = [&](int row) {
    Token token = {};
    token.gate = z[row * strides.z[0] + head * strides.z[1] + column * strides.z[2]];
    token.a = a[row * strides.a[0] + head * strides.a[1]];
    token.b = b[row * strides.b[0] + head * strides.b[1]];
    token.target = targets ? targets[row] : row;
#pragma unroll
    for (int i = 0; i < OWN_CHANNELS; ++i) {
      const int channel = channel_at(i * THREADS + thread, head);
      if (channel >= 0) token.channels[i] = qkv[row * strides.qkv[0] + channel * strides.qkv[1]];
    }
    return token;
  };
  u32 ticket = NO_TICKET;
  Token next = read(sequence * depth);
  for (int row = sequence * depth; row < (sequence + 1) * depth; ++row) {
    const Token token = next;
    if (row + 1 < (sequence + 1) * depth) next = read(row + 1);
    Element& result = out[(i64(row) * KEY_HEADS * GROUP + head) * V_DIM + column];
    if (token.target < 0 || token.target >= slots) {
      result = {};
      continue;
    }
#pragma unroll
    for (int i = 0; i < OWN_CHANNELS; ++i) {
      float sum = 0.f;
#pragma unroll
      for (int tap = 0; tap < WIDTH; ++tap) {
        past[i][tap] = tap + 1 < WIDTH ? past[i][(tap + 1) % WIDTH] : token.channels[i].widened();
        sum += past[i][tap] * weights[i][tap];
      }
      convolved[i * THREADS + thread] = sum * sigmoid(sum);
    }
    const float shifted = token.a.widened() + bias;
    const float softplus = (shifted < 0.f ? 0.f : shifted) + log1pf(expf(-fabsf(shifted)));
    const float decay = 1.f + expm1f(-decay_rate * softplus);  // a slow one would pile up the bias of `expf`
    __syncthreads();

    // A group's heads all read the past of its q and k, so only the last to have done so may overwrite that.
    if (GROUP > 1 && thread == 0 && token.target == source && ticket == NO_TICKET) {
      ticket = atomicInc(tickets + source * KEY_HEADS + head / GROUP, GROUP - 1);
    }
    float own[RUN], square = 0.f;
    state.advance(convolved, convolved + PADDED_DIM, convolved + 2 * PADDED_DIM, decay, sigmoid(token.b.widened()),
                  own);
    state.move<true>(states + token.target * strides.state[0] + head * strides.state[1], strides);
#pragma unroll
    for (int j = 0; j < RUN; ++j) {
      if (state.first_row == 0) results[state.column + j] = own[j];
      square += own[j] * own[j];
    }
    square = sum_over_lanes(square, 1, COLUMN_LANES);
    if (thread % WARP_SIZE == 0) squares[thread / WARP_SIZE] = square;
    if (thread == 0) is_last = (GROUP > 1 && token.target == source ? ticket : head % GROUP) == GROUP - 1;
    __syncthreads();

    float sum = 0.f;
#pragma unroll
    for (float part : squares)
      sum += part;
    const float gate = token.gate.widened();
    if (thread < V_DIM)
      result = Element::rounded(results[column] * rsqrtf(sum / V_DIM + eps) * norm * gate * sigmoid(gate));
#pragma unroll
    for (int i = 0; i < OWN_CHANNELS; ++i) {
      const int place = i * THREADS + thread, channel = channel_at(place, head);
      if (channel < 0 || (place < 2 * PADDED_DIM && !is_last)) continue;
#pragma unroll
      for (int tap = 0; tap < WIDTH; ++tap)
        past_of(token.target, channel, tap) = Element::rounded(past[i][tap]);
    }
  }
}
