#include "worker/trainer/cpu/sparse_convolution.h"

#include <algorithm>
#include <bit>

#include "worker/trainer/cpu/blocks.h"
#include "worker/trainer/cpu/convolution.h"
#include "worker/trainer/cpu/vectorized.h"
#include "worker/trainer/cpu/window.h"

namespace trainshed::trainer::cpu {
namespace {

// Shares out `items` among tasks that each sum a kernel's gradient, of `floats`, on their own. A
// large kernel gets fewer, to save memory.
Split KernelShares(int64_t items, int64_t floats) {
  const int64_t shares = 2 * std::clamp<int64_t>((1 << 19) / floats, 1, 8);
  return Split::Evenly(items, DivideUp(items, shares));
}

// A pixel at which one filter has a gradient.
struct Pick {
  uint32_t patch;  // Where its patch starts in the padded image.
  float gradient;
};

// One filter's picks in one image.
struct Picks {
  const Pick* begin;
  const Pick* end;
};

// A patch is read as whole vectors, each at a fixed distance from the patch's start in an image
// that has its padding around it. A run of floats that ends within a vector leaves lanes over,
// whose weights are zero and whose sums are dropped.
struct Layout {
  explicit Layout(const Window& w)
      : height(std::max(w.pad_top + w.height, RowsRead(w))),
        width(std::max(w.pad_left + w.width, ColumnsRead(w))),
        runs_per_row(w.dilation_w == 1 ? 1 : w.window_w),
        runs(w.window_h * runs_per_row),
        run_floats(int64_t{w.channels} * w.window_w / runs_per_row),
        run_stride(RoundUp(run_floats, VectorLanes())),
        vectors(runs * run_stride / VectorLanes()),
        image_floats(height * width * w.channels + run_stride - run_floats),
        is_input(image_floats == InputPixels(w) * w.channels) {}

  int64_t filter_floats() const { return runs * run_stride; }

  int64_t height, width;  // With the padding.
  int64_t runs_per_row, runs, run_floats, run_stride;
  int64_t vectors;       // In a patch.
  int64_t image_floats;  // With the padding, and room for the last vector.
  bool is_input;         // Whether an image needs neither.
};

// Adds each pick's patch, times its gradient, to kCount vectors of `sums`, held in registers.
template <int kLanes, int kCount>
void AddPatches(Picks picks, const float* image, const int32_t* places, float* sums) {
  using Vector = typename Vectors<kLanes>::Floats;
  Vector held[kCount];
  const float* from[kCount];
#pragma GCC unroll 16
  for (int v = 0; v < kCount; ++v) {
    held[v] = reinterpret_cast<Vector*>(sums)[v];
    from[v] = image + places[v];
  }
  for (const Pick* pick = picks.begin; pick != picks.end; ++pick) {
#pragma GCC unroll 16
    for (int v = 0; v < kCount; ++v) {
      held[v] += pick->gradient * *reinterpret_cast<const Vector*>(from[v] + pick->patch);
    }
  }
#pragma GCC unroll 16
  for (int v = 0; v < kCount; ++v) reinterpret_cast<Vector*>(sums)[v] = held[v];
}

// Adds kCount vectors of `weights`, held in registers, times each pick's gradient, to its patch.
template <int kLanes, int kCount>
void SpreadWeights(Picks picks, const float* weights, const int32_t* places, float* image) {
  using Vector = typename Vectors<kLanes>::Floats;
  Vector held[kCount];
  float* to[kCount];
#pragma GCC unroll 16
  for (int v = 0; v < kCount; ++v) {
    held[v] = reinterpret_cast<const Vector*>(weights)[v];
    to[v] = image + places[v];
  }
  for (const Pick* next = picks.begin; next != picks.end; ++next) {
    const Pick pick = *next;
#pragma GCC unroll 16
    for (int v = 0; v < kCount; ++v) {
      *reinterpret_cast<Vector*>(to[v] + pick.patch) += pick.gradient * held[v];
    }
  }
}

// Adds one pick to each filter's list, unless its gradient is zero. A branch could not be
// predicted. Inlined, it would run out of registers.
[[gnu::noinline]] void AppendPicks(const float* dy, const int32_t* positions, int64_t filters,
                                   const uint32_t* patch_starts, Pick* lists, uint32_t* ends) {
  for (int64_t f = 0; f < filters; ++f) {
    const uint32_t end = ends[f];
    const float gradient = dy[f];
    lists[end] = {patch_starts[positions[f]], gradient};
    ends[f] = end + (std::bit_cast<uint32_t>(gradient) << 1 != 0);
  }
}

// Covers `vectors` with calls of body(count as a Constant, first vector).
template <int kCount = 12, typename Body>
void InBlocks(int64_t first, int64_t vectors, const Body& body) {
  for (; first + kCount <= vectors; first += kCount) body(Constant<kCount>(), first);
  if constexpr (kCount > 1) InBlocks<kCount / 2>(first, vectors, body);
}

class SparseGradients {
 public:
  SparseGradients(const ConvolutionBackward& op, Builder& builder)
      : op_(op),
        layout_(op.window),
        size_(op.filters * layout_.filter_floats()),
        shares_(KernelShares(op.images, size_)),
        list_stride_(op.picks | 1),
        patch_starts_(builder.Shared(OutputPixels(op.window))),
        places_(builder.Shared(layout_.vectors)),
        weights_(builder.Shared(op.dx == kNone ? 0 : size_)),
        partial_(builder.Shared(op.dkernel == kNone ? 0 : shares_.count() * size_)),
        picks_(builder.PerThread(2 * list_stride_ * op.filters)),
        ends_(builder.PerThread(op.filters)),
        padded_(builder.PerThread(layout_.is_input ? 0 : layout_.image_floats)) {}

  void Run(const Frame& frame) const {
    WriteTables(frame);
    if (op_.dx != kNone) PackWeights(frame);
    frame.pool->Run(shares_.count(), [&](int64_t share, int thread) {
      float* sums = frame.At(partial_) + share * size_;
      if (op_.dkernel != kNone) std::fill_n(sums, size_, 0.0f);
      for (int64_t image = shares_[share].begin; image < shares_[share].end; ++image) {
        ListPicks(frame, thread, image);
        if (op_.dkernel != kNone) AddKernelGradient(frame, thread, image, sums);
        if (op_.dx != kNone) WriteInputGradient(frame, thread, image);
      }
    });
    if (op_.dkernel != kNone) GatherKernelGradient(frame);
  }

 private:
  void WriteTables(const Frame& frame) const {
    const Window& w = op_.window;
    auto* start = frame.At<uint32_t>(patch_starts_);
    for (int64_t r = 0; r < w.out_height; ++r) {
      for (int64_t c = 0; c < w.out_width; ++c) {
        *start++ =
            static_cast<uint32_t>((r * w.stride_h * layout_.width + c * w.stride_w) * w.channels);
      }
    }
    auto* place = frame.At<int32_t>(places_);
    const int lanes = VectorLanes();
    for (int64_t run = 0; run < layout_.runs; ++run) {
      const int64_t pixel = run / layout_.runs_per_row * w.dilation_h * layout_.width +
                            run % layout_.runs_per_row * w.dilation_w;
      for (int64_t i = 0; i < layout_.run_stride; i += lanes) {
        *place++ = static_cast<int32_t>(pixel * w.channels + i);
      }
    }
  }

  void PackWeights(const Frame& frame) const {
    const int64_t run_size = layout_.run_floats * op_.filters;
    float* weights = frame.At(weights_);
    if (layout_.run_stride != layout_.run_floats) std::fill_n(weights, size_, 0.0f);
    frame.ForEach(Split::Tasks(layout_.runs, 4 * run_size), [&](Range runs) {
      for (int64_t run = runs.begin; run < runs.end; ++run) {
        TransposeBlock({frame.At(op_.kernel) + run * run_size, op_.filters},
                       {weights + run * layout_.run_stride, layout_.filter_floats()},
                       layout_.run_floats, op_.filters);
      }
    });
  }

  void ListPicks(const Frame& frame, int thread, int64_t image) const {
    const int64_t size = int64_t{op_.picks} * op_.filters;
    const float* dy = frame.At(op_.dy) + image * size;
    const auto* positions = frame.At<int32_t>(op_.positions) + image * size;
    auto* ends = frame.At<uint32_t>(ends_, thread);
    for (int f = 0; f < op_.filters; ++f) ends[f] = static_cast<uint32_t>(f * list_stride_);
    for (int64_t at = 0; at < size; at += op_.filters) {
      AppendPicks(dy + at, positions + at, op_.filters, frame.At<uint32_t>(patch_starts_),
                  frame.At<Pick>(picks_, thread), ends);
    }
  }

  // Calls body(lanes, count, the filter's Picks, where the block starts among the filters' floats,
  // the block's places) for each block of vectors of each filter.
  template <typename Body>
  void ForEachBlock(const Frame& frame, int thread, const Body& body) const {
    Vectorized([=, all = frame.At<Pick>(picks_, thread), ends = frame.At<uint32_t>(ends_, thread),
                places = frame.At<int32_t>(places_), vectors = layout_.vectors,
                filters = op_.filters, stride = list_stride_](auto lanes) {
      for (int64_t filter = 0; filter < filters; ++filter) {
        const Picks picks = {all + filter * stride, all + ends[filter]};
        if (picks.begin == picks.end) continue;
        InBlocks(0, vectors, [&](auto count, int64_t first) {
          body(lanes, count, picks, (filter * vectors + first) * lanes, places + first);
        });
      }
    });
  }

  // The rows of the image itself, within a padded one.
  template <typename T>
  Rows<T> Interior(T* padded) const {
    const Window& w = op_.window;
    return {padded + (w.pad_top * layout_.width + w.pad_left) * w.channels,
            layout_.width * w.channels};
  }

  int64_t row_floats() const { return int64_t{op_.window.width} * op_.window.channels; }

  void AddKernelGradient(const Frame& frame, int thread, int64_t image, float* sums) const {
    const float* x = frame.At(op_.x) + image * op_.window.height * row_floats();
    if (!layout_.is_input) {
      float* padded = frame.At(padded_, thread);
      std::fill_n(padded, layout_.image_floats, 0.0f);
      CopyBlock({x, row_floats()}, Interior(padded), op_.window.height, row_floats());
      x = padded;
    }
    ForEachBlock(frame, thread, [=](auto lanes, auto count, Picks picks, int64_t at, auto* places) {
      AddPatches<decltype(lanes)::value, decltype(count)::value>(picks, x, places, sums + at);
    });
  }

  void WriteInputGradient(const Frame& frame, int thread, int64_t image) const {
    float* dx = frame.At(op_.dx) + image * op_.window.height * row_floats();
    float* padded = layout_.is_input ? dx : frame.At(padded_, thread);
    const float* weights = frame.At(weights_);
    std::fill_n(padded, layout_.image_floats, 0.0f);
    ForEachBlock(frame, thread, [=](auto lanes, auto count, Picks picks, int64_t at, auto* places) {
      SpreadWeights<decltype(lanes)::value, decltype(count)::value>(picks, weights + at, places,
                                                                    padded);
    });
    if (layout_.is_input) return;
    CopyBlock(Interior<const float>(padded), {dx, row_floats()}, op_.window.height, row_floats());
  }

  // Sums the shares into the first, and turns that back to the kernel's layout.
  void GatherKernelGradient(const Frame& frame) const {
    float* sums = frame.At(partial_);
    frame.ForEach(Split::Tasks(size_, shares_.count()), [&](Range range) {
      SumRows({sums + size_ + range.begin, size_}, sums + range.begin, shares_.count() - 1,
              range.size(), true);
    });
    const int64_t filters = op_.filters, stride = layout_.filter_floats();
    frame.ForEach(Split::Tasks(layout_.runs * layout_.run_floats, 4 * filters), [&](Range rows) {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const float* from =
            sums + row / layout_.run_floats * layout_.run_stride + row % layout_.run_floats;
        float* to = frame.At(op_.dkernel) + row * filters;
        for (int64_t f = 0; f < filters; ++f)
          to[f] = from[f * stride] + (op_.accumulate ? to[f] : 0);
      }
    });
  }

  ConvolutionBackward op_;
  Layout layout_;
  int64_t size_;         // Of the kernel, as [filters, filter_floats].
  Split shares_;         // Of the images.
  int64_t list_stride_;  // Between the filters' lists of picks.
  Scratch patch_starts_, places_, weights_, partial_;
  Scratch picks_, ends_, padded_;
};

}  // namespace

bool SparseIsQuicker(const ConvolutionBackward& op) {
  const Layout layout(op.window);
  if (layout.image_floats > INT32_MAX) return false;
  const int64_t pixels_per_pick = OutputPixels(op.window) / op.picks;
  // A load that overlaps part of a recent store waits for it.
  const bool stalls = op.dx != kNone && op.window.channels % VectorLanes() != 0;
  // The picks jump about, so in an image that is not in the cache they lose to Winograd's
  // algorithm.
  const bool outrun = layout.image_floats > 1 << 19 &&
                      WinogradIsQuicker(op.window, op.images, op.filters, op.bfloat16);
  return pixels_per_pick >= (stalls || outrun ? 16 : 3);
}

Kernel BuildSparse(const ConvolutionBackward& op, Builder& builder) {
  return [gradients = SparseGradients(op, builder)](const Frame& frame) { gradients.Run(frame); };
}

}  // namespace trainshed::trainer::cpu
