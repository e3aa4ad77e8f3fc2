// What a `TileMap` needs besides TMA: its layout, for the host to check, and the ends of rows that TMA cannot store.
#pragma once
#include <tilewright/detail/numeric.cuh>
#include <tilewright/tma.cuh>

namespace tw {

template <class Tile, int CLUSTER, int RANK>
struct TileMap;

namespace detail {

// `TileLayout` in tile_map.py mirrors this. It is all zeros for a parameter of any other type.
struct MapLayout {
  int kind, element_bytes, rows, columns, swizzle, cluster, rank;
};

// With its size, a letter tells an element's type. Of a type that is not known, only the size counts.
template <class T>
TW_DEVICE constexpr int kind_of() {
  if (IS_AMONG<Number<T>, Float16, Float32, double>) return 'f';
  if (IS_AMONG<Number<T>, BFloat16>) return 'b';
  if (IS_AMONG<Number<T>, Float8>) return '4';
  if (IS_AMONG<Number<T>, Float8E5M2>) return '5';
  if (IS_AMONG<T, signed char, short, int, long, i64>) return 'i';
  if (IS_AMONG<T, unsigned char, unsigned short, u32, unsigned long, u64>) return 'u';
  return '?';
}

template <class Parameter>
constexpr MapLayout LAYOUT_OF = {};
template <class Tile, int CLUSTER, int RANK>
constexpr MapLayout LAYOUT_OF<TileMap<Tile, CLUSTER, RANK>> = TileMap<Tile, CLUSTER, RANK>::LAYOUT;

// `tw.Kernel` adds a variable of this type to the source, and reads its value in the PTX.
#define TW_HAS_TILE_MAPS
template <class Kernel>
struct Signature;
template <class... Parameters>
struct Signature<void (*)(Parameters...)> {
  MapLayout layouts[sizeof...(Parameters) + 1] = {LAYOUT_OF<Parameters>...};
};

// The elements after the last whole 16 bytes of each row. Most tensors have none.
template <class T, int RANK>
struct RowEnds {
  T* data;
  i64 strides[RANK - 1];
  int shape[RANK];
  int first_column;

  // Calls `visit(in the tensor, in the tile)` for those under the tile at `origin`.
  template <class Tile, class Visit>
  TW_DEVICE void for_each(const Tile& tile, Coord<RANK> origin, Visit visit) const {
    const int count = shape[RANK - 1] - first_column;
    const u32 first = first_column - origin[RANK - 1];
    if (count == 0 || first >= Tile::COLUMNS) return;
    T* end = data + first_column;
#pragma unroll
    for (int axis = 0; axis < RANK - 1; ++axis) {
      if (origin[axis] >= shape[axis]) return;
      end += origin[axis] * strides[axis];
    }
#pragma unroll 1
    for (int row = 0; row < min(Tile::ROWS, shape[RANK - 2] - origin[RANK - 2]); ++row) {
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        visit(end[row * strides[RANK - 2] + i], tile(row, first + i));
      }
    }
    store_fence();  // the caller cannot know that this thread read the tile, which TMA may load again
  }
};

template <Reduction HOW, class Bits, class T>
TW_DEVICE void reduce_as(T& to, T value) {
  Bits* const place = reinterpret_cast<Bits*>(&to);
  Bits seen = *static_cast<volatile Bits*>(place), before;
  do {
    before = seen;
    const auto combine = [](auto a, auto b) {
      return HOW == Reduction::ADD ? a + b : HOW == Reduction::MIN ? min(a, b) : max(a, b);
    };
    if constexpr (sizeof(T) == 2) {
      using Half = Number<T>;
      const float other = bit_cast<Half>(value).widened();
      seen = atomicCAS(place, before, Half::rounded(combine(Half{before}.widened(), other)).bits);
    } else {
      seen = atomicCAS(place, before, bit_cast<Bits>(combine(bit_cast<T>(before), value)));
    }
  } while (seen != before);
}

// What `tma_reduce` does, for one element.
template <Reduction HOW, class T>
TW_DEVICE void reduce(T& to, T value) {
  if constexpr (sizeof(T) == 2) reduce_as<HOW, unsigned short>(to, value);
  if constexpr (sizeof(T) == 4) reduce_as<HOW, u32>(to, value);
  if constexpr (sizeof(T) == 8) reduce_as<HOW, u64>(to, value);
}

}  // namespace detail
}  // namespace tw
