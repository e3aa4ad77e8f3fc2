// What a kernel is compiled for, apart from its config. The CONFIG_ macros are the fields of `Variant` in call.py.
#pragma once
#include <tilewright/detail/numeric.cuh>

namespace tw::attention {

using Element = CONFIG_ELEMENT;
constexpr int QK_DIM = CONFIG_QK_DIM;
constexpr int V_DIM = CONFIG_V_DIM;

constexpr bool RAGGED = CONFIG_RAGGED;       // the lengths are in memory
constexpr int PAGE_SIZE = CONFIG_PAGE_SIZE;  // 0 without a block table
constexpr bool SPLIT = CONFIG_SPLIT;         // several tiles share out the keys of the same queries

constexpr bool CAUSAL = CONFIG_CAUSAL;      // a query sees only so far to its right
constexpr bool WINDOWED = CONFIG_WINDOWED;  // and to its left

enum class Softcap { NONE, FAST, EXACT };
constexpr Softcap SOFTCAP = Softcap::CONFIG_SOFTCAP;
constexpr bool ALIBI = CONFIG_ALIBI;
constexpr bool SINKS = CONFIG_SINKS;
constexpr bool DROPOUT = CONFIG_DROPOUT;

// As an addend to a score.
struct Boolean {
  bool attends;
  TW_DEVICE float widened() const { return attends ? 0.f : minus_infinity(); }
};
constexpr bool MASK_TENSOR = CONFIG_HAS_MASK;
using MaskElement = CONFIG_MASK_ELEMENT;

constexpr bool CHANGES_SCORES = SOFTCAP != Softcap::NONE || ALIBI || MASK_TENSOR;

}  // namespace tw::attention
