// What a kernel is compiled for, apart from its config. The CONFIG_ macros are the fields of `Variant` in call.py.
#pragma once
#include "device/captures.cuh"

namespace tw::attention {

using Element = CONFIG_ELEMENT;
constexpr int QK_DIM = CONFIG_QK_DIM;
constexpr int V_DIM = CONFIG_V_DIM;

constexpr bool RAGGED = CONFIG_RAGGED;       // the lengths are in memory
constexpr int PAGE_SIZE = CONFIG_PAGE_SIZE;  // 0 without a block table
constexpr bool SPLIT = CONFIG_SPLIT;         // several tiles share out the keys of the same queries

constexpr bool CAUSAL = CONFIG_CAUSAL;      // a query sees only so far to its right
constexpr bool WINDOWED = CONFIG_WINDOWED;  // and to its left

constexpr bool SPARSE = CONFIG_SPARSE;  // a block mask lists the keys that it may see

constexpr bool SINKS = CONFIG_SINKS;
constexpr bool DROPOUT = CONFIG_DROPOUT;

// cuda.py puts a call's own functions ahead of the source. These are what a call without any has in their place.
#ifndef FUNCTIONS_GIVEN
constexpr bool CHANGES_SCORES = false;  // `changed_score` does anything
constexpr bool CHANGES_SLOPE = false;   // its derivative is not always 1
constexpr bool HIDES_SCORES = false;    // `is_visible` is not always true
constexpr bool LEARNS = false;          // `score_gradient` also adds to the gradients of captured tensors
constexpr bool LONG_CHANGE = false;     // `changed_score` is many instructions
constexpr bool LONG_MASK = false;       // and so is `is_visible`
using Captures = Words<0>;

TW_DEVICE float changed_score(Score score, Where, const Captures&) { return score; }
TW_DEVICE bool is_visible(Where, const Captures&) { return true; }
TW_DEVICE float score_gradient(Score, float d_changed, Where, const Captures&) { return d_changed; }
#endif
constexpr bool HAS_FUNCTIONS = CHANGES_SCORES || HIDES_SCORES || SPARSE;
static_assert(CHANGES_SCORES || !(CHANGES_SLOPE || LEARNS));

}  // namespace tw::attention
