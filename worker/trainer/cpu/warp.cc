// The kernels that flip, move and resize images.

#include <algorithm>
#include <utility>
#include <vector>

#include "worker/trainer/backend/map_math.h"
#include "worker/trainer/backend/warp_math.h"
#include "worker/trainer/cpu/kernel.h"
#include "worker/trainer/cpu/vectorized.h"

namespace trainshed::trainer::cpu {
namespace {

void FlipRow(const Warp& op, const float* image, Turn turn, int row, float* out) {
  const int64_t channels = op.channels, last = (op.width - 1) * channels;
  const float* in =
      image + (turn.flip && op.flip_rows ? op.height - 1 - row : row) * (last + channels);
  if (!turn.flip || !op.flip_columns) {
    std::copy_n(in, last + channels, out);
    return;
  }
  for (int64_t c = 0; c < channels; ++c) {
    for (int64_t at = 0; at <= last; at += channels) out[at + c] = in[last - at + c];
  }
}

// Gives what Warped does. Most pixels come from well inside the image, where no fill mode matters.
void MoveRow(const Warp& op, const float* image, Turn turn, int row, float* out) {
  const int64_t channels = op.channels, down = op.width * channels;
  const auto right_edge = static_cast<float>(op.width - 1);
  const auto bottom_edge = static_cast<float>(op.height - 1);
  const float from_center = static_cast<float>(row) - bottom_edge / 2;
  for (int column = 0; column < op.width; ++column, out += channels) {
    const float right = static_cast<float>(column) - right_edge / 2;
    const float x = right_edge / 2 + turn.right + turn.xx * right + turn.xy * from_center;
    const float y = bottom_edge / 2 + turn.down + turn.yx * right + turn.yy * from_center;
    if (!op.bilinear || !(x >= 0 && x < right_edge && y >= 0 && y < bottom_edge)) {
      for (int c = 0; c < channels; ++c) out[c] = Warped(op, image, turn, row, column, c);
      continue;
    }
    const float across = x - floorf(x), below = y - floorf(y);
    const float* in = image + static_cast<int>(y) * down + static_cast<int>(x) * channels;
    for (int64_t c = 0; c < channels; ++c) {
      const float upper = (1 - across) * in[c] + across * in[channels + c];
      const float lower = (1 - across) * in[down + c] + across * in[down + channels + c];
      out[c] = (1 - below) * upper + below * lower;
    }
  }
}

}  // namespace

Kernel Build(const Warp& op, Builder&) {
  return [op](const Frame& frame) {
    const int64_t row_floats = int64_t{op.width} * op.channels;
    const int64_t floats = op.height * row_floats;
    frame.ForEach(Split::Tasks(op.images, 4 * floats), [&](Range images) {
      Vectorized([=, x = frame.At(op.x), y = frame.At(op.y), draws = frame.At(op.draws)] {
        for (int64_t image = images.begin; image < images.end; ++image) {
          const Turn turn = TurnOf(op, draws, image);
          for (int row = 0; row < op.height; ++row) {
            float* out = y + image * floats + row * row_floats;
            if (op.flip_rows || op.flip_columns) {
              FlipRow(op, x + image * floats, turn, row, out);
            } else {
              MoveRow(op, x + image * floats, turn, row, out);
            }
          }
        }
      });
    });
  };
}

Kernel Build(const Resample& op, Builder&) {
  struct Term {
    int64_t offset;
    float weight;
  };
  const int32_t samples = op.backward ? op.size : op.new_size;
  std::vector<std::vector<Term>> terms(samples);
  for (int32_t i = 0; i < samples; ++i) {
    ForEachTap(op, i,
               [&](int32_t at, float weight) { terms[i].push_back({at * op.inner, weight}); });
  }
  return [op, samples, terms = std::move(terms)](const Frame& frame) {
    const int64_t line = (op.backward ? op.new_size : op.size) * op.inner;
    frame.ForEach(Split::Tasks(op.outer * samples, 2 * op.inner), [&](Range rows) {
      Vectorized([=, &terms, from = frame.At(op.from), to = frame.At(op.to), inner = op.inner] {
        std::fill(to + rows.begin * inner, to + rows.end * inner, 0.0f);
        int64_t outer = rows.begin / samples, sample = rows.begin % samples;
        for (int64_t row = rows.begin; row < rows.end; ++row) {
          for (const Term term : terms[sample]) {
            const float* in = from + outer * line + term.offset;
#pragma omp simd
            for (int64_t c = 0; c < inner; ++c) to[row * inner + c] += term.weight * in[c];
          }
          if (++sample == samples) sample = 0, ++outer;
        }
      });
    });
  };
}

}  // namespace trainshed::trainer::cpu
