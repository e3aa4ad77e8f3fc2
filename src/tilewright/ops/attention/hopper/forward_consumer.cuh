// A warpgroup that computes 64 rows of each tile.
//
// A step starts S = Q K^T for one block of keys together with O += P V for the block before, and then takes the softmax
// of S while the tensor cores serve the other warpgroups. A warp stalls while it issues its products, so they keep the
// tensor cores busy only if its softmax is no longer than they are: hence `try_absorb`.
//
// Nothing drains between tiles. The first product of a tile goes out with the last one of the tile before, whose output
// is stored under the second, or just before it if the call has functions.
//
// On an H100 none of these is faster: Q in registers, 176 keys to a block, prefetching the next tile's keys to L2, and
// skipping the hidden half of the diagonal block.
#pragma once
#include "device/dropout.cuh"
#include "device/mask.cuh"
#include "device/results.cuh"
#include "device/scores.cuh"
#include "hopper/forward_layout.cuh"

namespace tw::attention {

// A step with many instructions is written out fewer times, which spares the instruction cache and compiles sooner.
// So it has one loop, and makes no guess at a tile's first reference, whose scores a mask might hide anyway.
constexpr bool LONG_STEP = HIDES_SCORES || SPARSE || LONG_CHANGE || CONFIG_EXACT;

struct Consumer {
  const Problem& problem;
  SharedMemory& shared;
  const int index;  // among the consumers
  const int warp;   // within the warpgroup
  const int lane;
  const TiledView<FRAGMENT_ROWS>* out;  // if the output is staged

  u32 tiles_taken = 0;
  u32 blocks_taken = 0;
  int place;  // of the next block in the tile's list, counting down
  int first_place;
  Blocks whole;  // those that the window and the end of the keys leave uncut
  bool output_started = false;
  OnlineSoftmax softmax;
  OnlineSoftmax finished;  // of the tile before
  dropout::Queries draws;
  Accumulator<BLOCK_N> scores;
  Slice weights[BLOCK_N / SLICE_COLUMNS];  // of the block before
  Accumulator<V_DIM> output;

  enum class Step { FIRST_OF_ALL, FIRST_OF_TILE, SECOND_OF_TILE, MASKED, UNMASKED, EITHER };

  TW_DEVICE void run() {
    if (!take_tile()) return;
    if (index == CONSUMERS - 1) pass_turn();
    step<Step::FIRST_OF_ALL>();
    output = {};  // so that the loops can always add to it: a choice there would hold up their second product
    while (true) {
      finish_blocks();
      finished = softmax;
      if (!take_tile()) break;
      step<Step::FIRST_OF_TILE>();
      if constexpr (HAS_FUNCTIONS) {  // users wait for these to compile, and one more kind of step adds a third
        store_finished();
        output = {};
      } else if (place >= first_place) {
        step<Step::SECOND_OF_TILE>();
      } else {
        store_finished();
      }
    }
    drain();
    store_finished();
    store_wait<0>();
  }

  // It stays in shared memory, since registers are short and few steps need it.
  TW_DEVICE const WorkTile& tile(int ago = 0) const { return shared.tiles[(tiles_taken - 1 - ago) % TILES_IN_FLIGHT]; }
  TW_DEVICE int first_row(const WorkTile& of) const { return of.row + index * wgmma::ROWS + warp * FRAGMENT_ROWS; }
  TW_DEVICE Mask<BLOCK_N> mask() const { return {problem, tile()}; }

  TW_DEVICE bool take_tile() {
    shared.q_pipeline[index].wait(tiles_taken++);
    place = uniform(tile().end_block - 1);
    first_place = uniform(tile().first_block);
    const Blocks uncut = mask().whole(tile().row + index * wgmma::ROWS, wgmma::ROWS);
    whole = {WINDOWED ? uniform(uncut.first) : 0, uniform(uncut.end)};
    if constexpr (DROPOUT) draws = dropout::Queries::of(tile(), first_row(tile()), lane);
    return place >= 0;
  }

  TW_DEVICE void finish_blocks() {
    if constexpr (LONG_STEP) {
      steps_down_to<Step::EITHER>(first_place);
    } else {
      if constexpr (CAUSAL) steps_down_to<Step::MASKED>(max(whole.end, first_place));
      steps_down_to<Step::UNMASKED>(WINDOWED ? max(whole.first, first_place) : first_place);
      if constexpr (WINDOWED) steps_down_to<Step::MASKED>(first_place);
    }
  }

  template <Step KIND>
  TW_DEVICE void steps_down_to(int last_place) {
#pragma unroll 1
    while (place >= last_place)
      step<KIND>();
  }

  template <Step KIND>
  TW_DEVICE void step() {
    constexpr bool OPENS_TILE = KIND == Step::FIRST_OF_ALL || KIND == Step::FIRST_OF_TILE;
    constexpr bool HAS_WEIGHTS = KIND != Step::FIRST_OF_ALL;
    const KeyBuffer& keys = shared.k[shared.k_pipeline.wait(blocks_taken)];
    const ListedBlock block =
        SPARSE ? shared.blocks[shared.k_pipeline.stage(blocks_taken)] : ListedBlock{place, HIDES_SCORES};
    wait_turn();
    wgmma::mma(scores, shared.q[index], transposed(keys), false);
    if constexpr (KIND == Step::SECOND_OF_TILE) {
      pass_turn();
      store_finished();
      start_output(false);
    } else {
      if constexpr (HAS_WEIGHTS) start_output(!OPENS_TILE || output_started);
      pass_turn();
    }

    wgmma::wait<HAS_WEIGHTS ? 1 : 0>(scores);
    shared.k_pipeline.release(blocks_taken, SPARSE || lane == 0);  // each lane has read `block` for itself
    shared.q_pipeline[index].release(0, place == first_place);
    const int first_key = block.number * BLOCK_N;
    const auto functions = ScoreFunctions<>::of(problem, tile(), tile().head, first_row(tile()), first_key, lane);
    functions.change(scores);
    if (needs_mask<KIND>(block.number)) mask().apply(scores, first_row(tile()), block.number, lane);
    bool absorbed;
    if (HIDES_SCORES && block.is_partial) {  // with a copy of its own, the mask function hides among the exponentials
      functions.hide(scores);
      absorbed = try_absorb<OPENS_TILE, HAS_WEIGHTS>(first_key);
    } else {
      absorbed = try_absorb<OPENS_TILE, HAS_WEIGHTS>(first_key);
    }
    if (__builtin_expect(!absorbed, false)) absorb_with_maxima<OPENS_TILE>(block.number);
    output_started = !OPENS_TILE;
    ++blocks_taken;
    --place;
  }

  // Where the answer is nearly always yes, it is a constant: with no branch, the masking hides among the exponentials.
  template <Step KIND>
  TW_DEVICE bool needs_mask(int block) const {
    const bool is_cut = block >= whole.end || (WINDOWED && block < whole.first);
    if constexpr (KIND == Step::MASKED || KIND == Step::UNMASKED) return KIND == Step::MASKED;
    if constexpr (KIND == Step::SECOND_OF_TILE || KIND == Step::EITHER) return (CAUSAL || WINDOWED) && is_cut;
    return CAUSAL || is_cut;
  }

  template <bool OPENS_TILE, bool HAS_WEIGHTS>
  TW_DEVICE bool try_absorb(int first_key) {
    constexpr bool TRIES = !(OPENS_TILE && LONG_STEP);
    if constexpr (OPENS_TILE && TRIES) softmax.guess_reference(scores, problem);
    if constexpr (HAS_WEIGHTS) {
      wgmma::wait<0>(output);
      shared.v_pipeline.release(blocks_taken - 1, lane == 0);
    }
    const auto dropped = [&](int r, int i, float weight) {
      return draws.left_of(weight, r, i, first_key, lane, problem);
    };
    return TRIES && softmax.try_absorb(scores, weights, problem, dropped);
  }

  template <bool OPENS_TILE>
  TW_DEVICE void absorb_with_maxima(int block) {
    // Or the compiler would keep each score less its reference from `try_absorb`, in as many registers again.
    if constexpr (CHANGES_SCORES) asm volatile("" : "+f"(softmax.reference[0]), "+f"(softmax.reference[1]));
    softmax.settle<OPENS_TILE>(scores, output, problem);
    softmax.absorb(scores, problem);
    draws.drop(scores, block, lane, problem);
#pragma unroll
    for (int slice = 0; slice < scores.SLICES; ++slice) {
      weights[slice] = scores.rounded<Element>(slice);
    }
  }

  // The last product of all has no scores to go out with.
  TW_DEVICE void drain() {
    wait_turn();
    start_output(output_started);
    if (index != CONSUMERS - 1) pass_turn();
    wgmma::wait<0>(output);
  }

  TW_DEVICE void start_output(bool accumulate) {
    const ValueBuffer& values = shared.v[shared.v_pipeline.wait(blocks_taken - 1)];
    wgmma::mma(output, weights, values, accumulate);
  }

  // The consumers start their products in rotation, so that one's softmax falls under another's products.
  TW_DEVICE void wait_turn() const {
    if (CONSUMERS > 1) sync_named(1 + index, 2 * WARPGROUP_SIZE);
  }
  TW_DEVICE void pass_turn() const {
    if (CONSUMERS > 1) arrive_named(1 + (index + 1) % CONSUMERS, 2 * WARPGROUP_SIZE);
  }

  // Each warp sends off its own 16 rows, so none waits for another.
  TW_DEVICE void store_finished() {
    const Strip strip = {problem, tile(1), first_row(tile(1)), lane};
    if constexpr (SPLIT) return strip.store_part(output, finished);
    strip.normalize(output, finished);
#if CONFIG_STAGED_OUTPUT
    OutputBuffer& staging = shared.out[index * WARPGROUP_WARPS + warp];
    store_wait<0>();
    __syncwarp();
#pragma unroll
    for (int slice = 0; slice < output.SLICES; ++slice) {
      output.rounded<Element>(slice).store(staging.slice_address(0, slice, lane));
    }
    store_fence();
    __syncwarp();
    if (elect_one()) out->store(staging, strip.tile.query(strip.first_row), strip.present_rows());
    __syncwarp();
#else
    strip.store(output, problem.out, problem.v_dim);
#endif
  }
};

}  // namespace tw::attention
