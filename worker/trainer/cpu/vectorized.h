// Compiles a loop for three generations of x86-64, and picks one when it runs.
#pragma once

#include <type_traits>

namespace trainshed::trainer::cpu {

// The floats in a vector register: 4, 8 or 16. It follows oneDNN's choice of instructions, and so
// ONEDNN_MAX_CPU_ISA.
int VectorLanes();

// Whether this CPU multiplies bfloat16 itself, which is then about twice as quick as float32.
bool MultipliesBfloat16();

// Whether it has AMX, whose tiles multiply bfloat16 many times as quickly again.
bool HasMatrixTiles();

// Lets a value that is known at compile time pass as an argument.
template <auto kValue>
using Constant = std::integral_constant<decltype(kValue), kValue>;

// For the few loops that must keep their values in registers. They may lie at any float's address.
template <int kLanes>
struct Vectors {
  using Floats [[gnu::vector_size(4 * kLanes), gnu::aligned(4), gnu::may_alias]] = float;
  using Integers [[gnu::vector_size(4 * kLanes), gnu::aligned(4), gnu::may_alias]] = int;
};

namespace internal {

template <int kLanes, typename Body>
void Call(const Body& body) {
  if constexpr (std::is_invocable_v<Body>) {
    body();
  } else {
    body(Constant<kLanes>());
  }
}

// Each takes its own copy of `body`, whose captured values no store can then change.
template <typename Body>
[[gnu::flatten, gnu::noinline, gnu::target("avx512f,avx512vl,avx512bw,avx512dq,avx2,fma")]]
void OnAvx512(const Body& body) {
  Call<16>(Body(body));
}

template <typename Body>
[[gnu::flatten, gnu::noinline, gnu::target("avx2,fma")]] void OnAvx2(const Body& body) {
  Call<8>(Body(body));
}

template <typename Body>
[[gnu::flatten, gnu::noinline]] void OnSse2(const Body& body) {
  Call<4>(Body(body));
}

}  // namespace internal

// Runs `body`, and all that can be inlined in it, with the widest vectors that the machine has.
// `body` may take a Constant, which is VectorLanes(). It should capture by value.
template <typename Body>
void Vectorized(const Body& body) {
  const int lanes = VectorLanes();
  if (lanes == 16) {
    internal::OnAvx512(body);
  } else if (lanes == 8) {
    internal::OnAvx2(body);
  } else {
    internal::OnSse2(body);
  }
}

// Calls `body` with the Constant among kChoices that equals `value`, so that a loop in it has no
// branch on `value`. Returns whether there was one.
template <auto... kChoices, typename Body>
bool Specialize(std::common_type_t<decltype(kChoices)...> value, const Body& body) {
  return ((value == kChoices && (body(Constant<kChoices>()), true)) || ...);
}

}  // namespace trainshed::trainer::cpu
