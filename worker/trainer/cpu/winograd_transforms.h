// The transforms of Winograd's algorithm F(4 x 4, 3 x 3), which gets a tile of 4 by 4 outputs from
// 6 by 6 inputs with 36 multiplications instead of 144. A row of inputs and a row of the kernel are
// taken to six points, where they are multiplied, and four outputs are taken back from those. The
// points are 0, a, -a, b, -b and infinity; these a and b round less than 1 and 2 do.
//
// Each transform works along one axis, on vectors of channels.
#pragma once

namespace trainshed::trainer::cpu::winograd {

constexpr int kTile = 4, kSide = 6, kPoints = kSide * kSide;
constexpr float kA = 0.625f, kB = 1.5f, kAA = kA * kA, kBB = kB * kB;
// What the kernel is scaled by at 0, at a and -a, and at b and -b.
constexpr float kAtZero = 1 / (kAA * kBB);
constexpr float kAtA = 1 / (2 * kAA * (kAA - kBB)), kAtB = 1 / (2 * kBB * (kBB - kAA));

struct FromInputs {
  static constexpr int kIn = kSide, kOut = kSide;
  template <typename V>
  static void Apply(const V* in, V* out) {
    const V even_a = in[4] - kBB * in[2], odd_a = in[3] - kBB * in[1];
    const V even_b = in[4] - kAA * in[2], odd_b = in[3] - kAA * in[1];
    out[0] = kAA * kBB * in[0] - (kAA + kBB) * in[2] + in[4];
    out[1] = even_a + kA * odd_a;
    out[2] = even_a - kA * odd_a;
    out[3] = even_b + kB * odd_b;
    out[4] = even_b - kB * odd_b;
    out[5] = kAA * kBB * in[1] - (kAA + kBB) * in[3] + in[5];
  }
};

struct FromKernel {
  static constexpr int kIn = 3, kOut = kSide;
  template <typename V>
  static void Apply(const V* in, V* out) {
    const V even_a = kAtA * (in[0] + kAA * in[2]), even_b = kAtB * (in[0] + kBB * in[2]);
    out[0] = kAtZero * in[0];
    out[1] = even_a + kAtA * kA * in[1];
    out[2] = even_a - kAtA * kA * in[1];
    out[3] = even_b + kAtB * kB * in[1];
    out[4] = even_b - kAtB * kB * in[1];
    out[5] = in[2];
  }
};

struct ToOutputs {
  static constexpr int kIn = kSide, kOut = kTile;
  template <typename V>
  static void Apply(const V* in, V* out) {
    const V even_a = in[1] + in[2], odd_a = in[1] - in[2];
    const V even_b = in[3] + in[4], odd_b = in[3] - in[4];
    out[0] = in[0] + even_a + even_b;
    out[1] = kA * odd_a + kB * odd_b;
    out[2] = kAA * even_a + kBB * even_b;
    out[3] = in[5] + kAA * kA * odd_a + kBB * kB * odd_b;
  }
};

// The next two are the transposes of ToOutputs and FromKernel, for the kernel's gradient.

struct FromOutputs {
  static constexpr int kIn = kTile, kOut = kSide;
  template <typename V>
  static void Apply(const V* in, V* out) {
    const V even_a = in[0] + kAA * in[2], odd_a = in[1] + kAA * in[3];
    const V even_b = in[0] + kBB * in[2], odd_b = in[1] + kBB * in[3];
    out[0] = in[0];
    out[1] = even_a + kA * odd_a;
    out[2] = even_a - kA * odd_a;
    out[3] = even_b + kB * odd_b;
    out[4] = even_b - kB * odd_b;
    out[5] = in[3];
  }
};

struct ToKernel {
  static constexpr int kIn = kSide, kOut = 3;
  template <typename V>
  static void Apply(const V* in, V* out) {
    const V even_a = kAtA * (in[1] + in[2]), even_b = kAtB * (in[3] + in[4]);
    out[0] = kAtZero * in[0] + even_a + even_b;
    out[1] = kAtA * kA * (in[1] - in[2]) + kAtB * kB * (in[3] - in[4]);
    out[2] = in[5] + kAA * even_a + kBB * even_b;
  }
};

// Applies a transform along both axes: load(vector, i, j) gives each input, and store(vector, i, j)
// takes each output.
template <typename Transform, typename V, typename Load, typename Store>
void Both(const Load& load, const Store& store) {
  V half[Transform::kOut][Transform::kIn], in[Transform::kIn], out[Transform::kOut];
#pragma GCC unroll 6
  for (int j = 0; j < Transform::kIn; ++j) {
#pragma GCC unroll 6
    for (int i = 0; i < Transform::kIn; ++i) load(in[i], i, j);
    Transform::Apply(in, out);
#pragma GCC unroll 6
    for (int i = 0; i < Transform::kOut; ++i) half[i][j] = out[i];
  }
#pragma GCC unroll 6
  for (int i = 0; i < Transform::kOut; ++i) {
    Transform::Apply(half[i], out);
#pragma GCC unroll 6
    for (int j = 0; j < Transform::kOut; ++j) store(out[j], i, j);
  }
}

}  // namespace trainshed::trainer::cpu::winograd
