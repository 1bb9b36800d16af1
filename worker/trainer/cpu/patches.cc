#include "worker/trainer/cpu/patches.h"

#include <algorithm>

#include "worker/trainer/cpu/lanes.h"
#include "worker/trainer/cpu/window.h"

namespace trainshed::trainer::cpu {
namespace {

// Some columns of the patches that are neighbours in a row of the image too.
struct PatchRun {
  int64_t row;    // From the window's top.
  int64_t first;  // In floats, from the window's left edge.
  int64_t count;
};

// The longest that starts at `column`.
PatchRun RunFrom(const Window& w, int64_t groups, const Block& block, int64_t column) {
  const int64_t own = w.channels / groups, tap = column / own, across = tap % w.window_w;
  const int64_t taps = groups == 1 && w.dilation_w == 1 ? w.window_w - across : 1;
  return {tap / w.window_w * w.dilation_h,
          across * w.dilation_w * w.channels + block.group * own + column % own,
          std::min(taps * own - column % own, block.columns.end - column)};
}

}  // namespace

bool Patches::AreInPlace(const Window& w) {
  return w.window_h == 1 && w.window_w == 1 && w.stride_h == 1 && w.stride_w == 1 &&
         w.pad_top == 0 && w.pad_left == 0 && w.out_height == w.height && w.out_width == w.width;
}

Rows<const float> Patches::operator()(const Block& block, float* buffer) const {
  const Window& w = window;
  if (AreInPlace(w)) return Stored<const float>{{images, w.channels}, w.channels / groups}(block);
  const int64_t row_floats = int64_t{w.width} * w.channels, step = int64_t{w.stride_w} * w.channels;
  const Rows<float> out = {buffer, SpreadStride(block.columns.size())};
  for (int64_t pixel = block.rows.begin; pixel < block.rows.end;) {
    const float* image = images + pixel / OutputPixels(w) * w.height * row_floats;
    const int64_t top = pixel % OutputPixels(w) / w.out_width * w.stride_h - w.pad_top;
    const int64_t left = pixel % w.out_width * step - int64_t{w.pad_left} * w.channels;
    const int64_t pixels = std::min(w.out_width - pixel % w.out_width, block.rows.end - pixel);
    for (int64_t column = block.columns.begin; column < block.columns.end;) {
      const PatchRun run = RunFrom(w, groups, block, column);
      const bool outside = top + run.row < 0 || top + run.row >= w.height;
      const float* row = outside ? image : image + (top + run.row) * row_floats;
      const int64_t first = left + run.first, width = outside ? 0 : row_floats;
      if (pixels == block.rows.size() && run.count == block.columns.size() && first >= 0 &&
          first + (pixels - 1) * step + run.count <= width) {
        return {row + first, step};
      }
      if (buffer == nullptr) return {};
      Vectorized(
          [=, to = out[pixel - block.rows.begin] + column - block.columns.begin](auto lanes) {
            using L = Lanes<decltype(lanes)::value>;
            for (int64_t i = 0, at = first; i < pixels; ++i, at += step) {
              float* patch = to + i * out.stride;
              if (at >= 0 && at + run.count <= width) {
                L::Copy(row + at, patch, run.count);
                continue;
              }
              L::Clear(patch, run.count);
              const int64_t begin = std::max<int64_t>(at, 0), end = std::min(at + run.count, width);
              if (begin < end) L::Copy(row + begin, patch + begin - at, end - begin);
            }
          });
      column += run.count;
    }
    pixel += pixels;
  }
  return {out.data, out.stride};
}

}  // namespace trainshed::trainer::cpu
