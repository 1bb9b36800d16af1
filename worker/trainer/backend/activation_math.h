// The activations and their slopes, as Keras defines them.
#pragma once

#include <cmath>

#include "worker/trainer/backend/elementary_math.h"
#include "worker/trainer/backend/ops.h"

namespace trainshed::trainer {

constexpr float kSeluScale = 1.05070098f;
constexpr float kSeluAlpha = 1.67326324f;

// Like every function here, it lets a NaN through, so that the loss reports it.
TRAINSHED_HOST_DEVICE inline float Clamp(float x, float low, float high) {
  return x < low ? low : (x > high ? high : x);
}

TRAINSHED_HOST_DEVICE inline float Sigmoid(float x) { return 1 / (1 + Exp(-x)); }

TRAINSHED_HOST_DEVICE inline float Softplus(float x) {
  return (x < 0 ? 0 : x) + Log1pOfFraction(Exp(-fabsf(x)));
}

TRAINSHED_HOST_DEVICE inline float NormalCdf(float x) { return 0.5f * (1 + Erf(x * 0.70710678f)); }

// The approximation of NormalCdf by a tanh, which is a sigmoid of x * (kGeluLine + kGeluCube *
// x^2).
constexpr float kGeluLine = 1.59576912f;
constexpr float kGeluCube = 0.044715f * kGeluLine;

TRAINSHED_HOST_DEVICE inline bool SlopeNeedsInput(Activation activation) {
  return activation.kind >= ActivationKind::kSilu;
}

TRAINSHED_HOST_DEVICE inline float Apply(Activation activation, float x) {
  switch (activation.kind) {
    case ActivationKind::kLinear:
      return x;
    case ActivationKind::kRelu:
      return x < 0 ? 0 : x;
    case ActivationKind::kTanh:
      return Tanh(x);
    case ActivationKind::kSigmoid:
      return Sigmoid(x);
    case ActivationKind::kLeakyRelu:
      return x < 0 ? activation.alpha * x : x;
    case ActivationKind::kRelu6:
      return Clamp(x, 0, 6);
    case ActivationKind::kElu:
      return x < 0 ? activation.alpha * Expm1OfNegative(x) : x;
    case ActivationKind::kSelu:
      return kSeluScale * (x < 0 ? kSeluAlpha * Expm1OfNegative(x) : x);
    case ActivationKind::kSoftplus:
      return Softplus(x);
    case ActivationKind::kSoftsign:
      return x / (1 + fabsf(x));
    case ActivationKind::kHardSigmoid:
      return Clamp(x + 3, 0, 6) / 6;
    case ActivationKind::kExponential:
      return Exp(x);
    case ActivationKind::kSilu:
      return x * Sigmoid(x);
    case ActivationKind::kGelu:
      return x * NormalCdf(x);
    case ActivationKind::kMish:
      return x * Tanh(Softplus(x));
    case ActivationKind::kHardSilu:
      return x * Clamp(x + 3, 0, 6) / 6;
    case ActivationKind::kApproximateGelu:
      return x * Sigmoid(x * (kGeluLine + kGeluCube * x * x));
  }
  return x;
}

// `v` is the input if SlopeNeedsInput, and otherwise the output.
TRAINSHED_HOST_DEVICE inline float Slope(Activation activation, float v) {
  switch (activation.kind) {
    case ActivationKind::kLinear:
      return 1;
    case ActivationKind::kRelu:
      return v > 0 ? 1.0f : 0.0f;
    case ActivationKind::kTanh:
      return 1 - v * v;
    case ActivationKind::kSigmoid:
      return v * (1 - v);
    case ActivationKind::kLeakyRelu:
      return v > 0 ? 1 : activation.alpha;
    case ActivationKind::kRelu6:
      return v > 0 && v < 6 ? 1.0f : 0.0f;
    case ActivationKind::kElu:
      return v < 0 ? v + activation.alpha : (v > 0 ? 1 : activation.alpha);
    case ActivationKind::kSelu:
      return v < 0 ? v + kSeluScale * kSeluAlpha : kSeluScale;
    case ActivationKind::kSoftplus:
      return -Expm1OfNegative(-v);
    case ActivationKind::kSoftsign:
      return (1 - fabsf(v)) * (1 - fabsf(v));
    case ActivationKind::kHardSigmoid:
      return v > 0 && v < 1 ? 1.0f / 6 : 0;
    case ActivationKind::kExponential:
      return v;
    case ActivationKind::kSilu:
      return Sigmoid(v) * (1 + v * (1 - Sigmoid(v)));
    case ActivationKind::kGelu:
      return NormalCdf(v) + v * 0.39894228f * Exp(-0.5f * v * v);
    case ActivationKind::kMish: {
      const float gate = Tanh(Softplus(v));
      return gate + v * (1 - gate * gate) * Sigmoid(v);
    }
    case ActivationKind::kHardSilu:
      return v <= -3 ? 0 : (v >= 3 ? 1 : (2 * v + 3) / 6);
    case ActivationKind::kApproximateGelu: {
      const float gate = Sigmoid(v * (kGeluLine + kGeluCube * v * v));
      return gate + v * gate * (1 - gate) * (kGeluLine + 3 * kGeluCube * v * v);
    }
  }
  return 1;
}

}  // namespace trainshed::trainer
