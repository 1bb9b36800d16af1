#include "worker/trainer/cpu/winograd_tiles.h"

#include "worker/trainer/cpu/lanes.h"
#include "worker/trainer/cpu/panel_product.h"

namespace trainshed::trainer::cpu::winograd {
namespace {

template <typename Transform>
void TransformTiles(const TiledImages<const float>& images, Range tiles, Range channels,
                    const PointMatrices& matrices, bool packed, float* out) {
  Vectorized([=, width = PanelWidth()](auto lanes) {
    constexpr int kLanes = decltype(lanes)::value;
    using L = Lanes<kLanes>;
    using Floats = typename L::Floats;
    for (int64_t t = 0; t < tiles.size(); ++t) {
      const float* pixels[Transform::kIn][Transform::kIn];
      images.Find(tiles.begin + t, pixels);
      for (int64_t c = 0; c < channels.size(); c += kLanes) {
        float* to =
            out + (packed ? PlaceInPanels<kLanes>(width, tiles.size(), channels.size(), t, c)
                          : t * matrices.row_stride + c);
        Both<Transform, Floats>(
            [&](Floats& value, int i, int j) {
              if (pixels[i][j] == nullptr) {
                value = Floats{};
                return;
              }
              const float* from = pixels[i][j] + channels.begin + c;
              __builtin_prefetch(from + kTile * images.channels, 0, 2);
              L::Load(value, from, channels.size() - c);
            },
            [&](Floats& value, int i, int j) {
              L::At(to + (i * kSide + j) * matrices.point_stride) = value;
            });
      }
    }
  });
}

}  // namespace

void TransformInputs(const TiledImages<const float>& images, Range tiles, Range channels,
                     const PointMatrices& matrices, float* out) {
  TransformTiles<FromInputs>(images, tiles, channels, matrices, /*packed=*/false, out);
}

void TransformSlopes(const TiledImages<const float>& images, Range tiles, Range channels,
                     const PointMatrices& matrices, float* out) {
  TransformTiles<FromOutputs>(images, tiles, channels, matrices, /*packed=*/true, out);
}

void WriteTiles(const float* sums, const PointMatrices& matrices, Range tiles, Range filters,
                const TiledImages<float>& images, Finish finish) {
  Vectorized([=](auto lanes) {
    constexpr int kLanes = decltype(lanes)::value;
    using L = Lanes<kLanes>;
    using Floats = typename L::Floats;
    for (int64_t t = 0; t < tiles.size(); ++t) {
      float* pixels[kTile][kTile];
      images.Find(tiles.begin + t, pixels);
      for (int64_t f = 0; f < filters.size(); f += kLanes) {
        const int64_t count = filters.size() - f;
        const float* from = sums + t * matrices.row_stride + f;
        Floats y[kTile][kTile], noise = {}, bias = {};
        Both<ToOutputs, Floats>(
            [&](Floats& value, int i, int j) {
              L::Load(value, from + (i * kSide + j) * matrices.point_stride, count);
              Floats size;
              L::Magnitude(size, value);
              noise += size;
            },
            [&](Floats& value, int i, int j) {
              y[i][j] = value;
              L::Magnitude(value, value);
              noise += value;
            });
        // A blank patch must give exactly 0, whatever else is in its tile, or a ReLU would take the
        // rounding error for a signal and let a gradient through.
        noise *= 0x1p-20f;
        if (finish.bias != nullptr) L::Load(bias, finish.bias + filters.begin + f, count);
#pragma GCC unroll 16
        for (int p = 0; p < kTile * kTile; ++p) {
          if (pixels[p / kTile][p % kTile] == nullptr) continue;
          float* to = pixels[p / kTile][p % kTile] + filters.begin + f;
          __builtin_prefetch(to + kTile * images.channels, 1, 2);
          Floats value = y[p / kTile][p % kTile], size;
          if (finish.accumulate) L::Load(bias, to, count);
          L::Magnitude(size, value);
          L::ZeroBelow(value, size, noise);
          value += bias;
          if (finish.relu) L::ZeroBelow(value, value, Floats{});
          L::Store(to, value, count);
        }
      }
    }
  });
}

}  // namespace trainshed::trainer::cpu::winograd
