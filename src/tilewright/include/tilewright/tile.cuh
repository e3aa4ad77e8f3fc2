// Tiles in shared memory, and TMA's copies between them and a tensor. docs/kernels.md lists what is public.
#pragma once
#include <tilewright/detail/tile_layout.cuh>
#include <tilewright/detail/tile_map.cuh>
#include <tilewright/tma.cuh>

namespace tw {

// A tensor of RANK axes, whose last two are cut into tiles. CLUSTER blocks share the loading of each.
// Made by `TensorMap.for_tile`, and taken as a `const __grid_constant__` parameter. tile_map.py mirrors it.
template <class Tile_, int CLUSTER = 1, int RANK = 2>
struct TileMap {
  using Tile = Tile_;
  using Element = typename Tile::Element;
  static_assert(RANK >= 2 && RANK <= 5, "a tiled tensor has 2 to 5 axes");
  static_assert(Tile::COLUMNS % Tile::PANEL_WIDTH == 0, "the swizzle must divide the bytes of a tile's row");
  static_assert(CLUSTER >= 1 && CLUSTER <= 8 && Tile::ROWS % (CLUSTER * SWIZZLE_ROWS) == 0,
                "up to 8 blocks share a tile, and each loads a multiple of 8 rows");

  static constexpr int SLICE_ROWS = Tile::ROWS / CLUSTER;
  static constexpr int BOX_ROWS = detail::box_side(SLICE_ROWS, SWIZZLE_ROWS);
  static constexpr detail::MapLayout LAYOUT = {
      detail::kind_of<Element>(), sizeof(Element), Tile::ROWS, Tile::COLUMNS, Tile::SWIZZLE, CLUSTER, RANK};

  TensorMap whole;
  TensorMap trimmed;  // to a multiple of 16 bytes a row, since a store would write on to the next one
  detail::RowEnds<Element, RANK> ends;

  // Counts tiles along the last two axes, and elements along any before them.
  struct Place {
    Coord<RANK> origin;

    template <class... Index>
    TW_DEVICE Place(Index... indices) : origin{int(indices)...} {
      static_assert(sizeof...(Index) == RANK, "a tile's coordinate has an index for each of the tensor's axes");
      origin[RANK - 2] *= Tile::ROWS;
      origin[RANK - 1] *= Tile::COLUMNS;
    }
  };

  // Calls `copy(offset in the tile, origin in the tensor)` for each box of ROWS rows from `first_row` on.
  template <int ROWS, class Copy>
  static TW_DEVICE void for_each_box(Place at, int first_row, Copy copy) {
#pragma unroll
    for (int panel = 0; panel < Tile::PANELS; ++panel) {
#pragma unroll
      for (int row = 0; row < ROWS; row += BOX_ROWS) {
        Coord<RANK> origin = at.origin;
        origin[RANK - 2] += first_row + row;
        origin[RANK - 1] += panel * Tile::PANEL_WIDTH;
        copy(panel * Tile::PANEL_BYTES + (first_row + row) * Tile::ROW_BYTES, origin);
      }
    }
  }
};

// One thread calls each of these.

// Brings the tile, with the map's fill outside the tensor. It is one arrival at `done`, complete with the last byte.
// With a CLUSTER, each block in the mask `blocks` makes the same call, and sends its slice of the rows to them all.
template <class Map>
TW_DEVICE void load_tile(typename Map::Tile& tile, const Map& map, typename Map::Place at, Barrier& done, u32 blocks,
                         CacheHint hint = CacheHint::NORMAL) {
  constexpr bool IS_SHARED = Map::LAYOUT.cluster > 1;
  const int slice = IS_SHARED ? __popc(blocks & (1 << cluster_rank()) - 1) : 0;
  done.arrive_expecting(sizeof(tile));
  Map::template for_each_box<Map::SLICE_ROWS>(at, slice * Map::SLICE_ROWS, [&](int offset, auto origin) {
    if constexpr (IS_SHARED) {
      tma_load_multicast(tile.panels[0] + offset, map.whole, origin, done, blocks, hint);
    } else {
      tma_load(tile.panels[0] + offset, map.whole, origin, done, hint);
    }
  });
}

// The same, among blocks of consecutive ranks.
template <class Map>
TW_DEVICE void load_tile(typename Map::Tile& tile, const Map& map, typename Map::Place at, Barrier& done,
                         CacheHint hint = CacheHint::NORMAL) {
  constexpr int CLUSTER = Map::LAYOUT.cluster;
  load_tile(tile, map, at, done, (1 << CLUSTER) - 1 << cluster_rank() / CLUSTER * CLUSTER, hint);
}

// Leaves out what lies past the tensor's end. It is one group for `store_wait`.
template <class Map>
TW_DEVICE void store_tile(const Map& map, typename Map::Place at, const typename Map::Tile& tile) {
  Map::template for_each_box<Map::Tile::ROWS>(at, 0, [&](int offset, auto origin) {
    if (map.ends.first_column > 0) tma_store(map.trimmed, origin, tile.panels[0] + offset);
  });
  store_commit();
  map.ends.for_each(tile, at.origin, [](auto& to, const auto& value) { to = value; });
}

// A store that combines each element, atomically, with the one that is there.
template <Reduction HOW = Reduction::ADD, class Map>
TW_DEVICE void reduce_tile(const Map& map, typename Map::Place at, const typename Map::Tile& tile) {
  constexpr int KIND = Map::LAYOUT.kind, BYTES = Map::LAYOUT.element_bytes;
  constexpr bool HALVES = IS_AMONG<Number<typename Map::Element>, Float16, BFloat16>;
  static_assert(HOW != Reduction::ADD || HALVES || (BYTES == 4 && KIND != '?') || (BYTES == 8 && KIND == 'u'),
                "TMA adds float16, bfloat16, float32, int32, uint32 and uint64; view int64 as uint64");
  static_assert(HOW == Reduction::ADD || HALVES || (BYTES >= 4 && (KIND == 'i' || KIND == 'u')),
                "TMA has min and max for float16, bfloat16 and integers of 32 or 64 bits");
  Map::template for_each_box<Map::Tile::ROWS>(at, 0, [&](int offset, auto origin) {
    if (map.ends.first_column > 0) tma_reduce<HOW>(map.trimmed, origin, tile.panels[0] + offset);
  });
  store_commit();
  map.ends.for_each(tile, at.origin, [](auto& to, const auto& value) { detail::reduce<HOW>(to, value); });
}

}  // namespace tw
