// Where a sampling point falls, for the CUDA kernels. The CONFIG_ macros come from cuda.py.
#pragma once
#include <tilewright/detail/numeric.cuh>
#include <tilewright/detail/threads.cuh>

namespace tw::deformable {

using Value = CONFIG_VALUE;
using Location = CONFIG_LOCATION;
using Weight = CONFIG_WEIGHT;
constexpr int CHANNELS = CONFIG_CHANNELS;
constexpr int LEVELS = CONFIG_LEVELS;
constexpr int POINTS = CONFIG_POINTS;

struct Shape {
  int height, width;
};

struct Shapes {
  Shape of[LEVELS];
};

struct alignas(2 * sizeof(Location)) Point {
  Location x, y;
};

// The 2 x 2 pixels around a point.
struct Cell {
  int x, y;           // of the top left one: from -1 on, or OUTSIDE
  float right, down;  // the shares of the second column and the second row

  static constexpr int OUTSIDE = -2;

  static TW_DEVICE Cell around(Point point, Shape shape) {
    const float x = fmaf(point.x.widened(), shape.width, -0.5f);
    const float y = fmaf(point.y.widened(), shape.height, -0.5f);
    if (!(x >= -1.f && x < shape.width && y >= -1.f && y < shape.height)) return {OUTSIDE, OUTSIDE};  // NaN too
    const float left = floorf(x);
    const float top = floorf(y);
    // From the location again, so that the share is rounded once.
    return {int(left), int(top), fmaf(point.x.widened(), shape.width, -0.5f - left),
            fmaf(point.y.widened(), shape.height, -0.5f - top)};
  }
};

}  // namespace tw::deformable
