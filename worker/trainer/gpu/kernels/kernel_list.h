// A list of kernels, in which each has a place.
#pragma once

#include <cstdint>
#include <type_traits>

namespace trainshed::trainer::gpu {

template <class... Kernels>
struct KernelList {
  static_assert((std::is_trivially_copyable_v<Kernels> && ...));
  // The least that any GPU allows for a kernel's arguments is 4 KiB.
  static_assert(((sizeof(Kernels) <= 1024) && ...));

  template <class Kernel>
  static constexpr uint32_t PlaceOf() {
    static_assert((std::is_same_v<Kernel, Kernels> || ...), "the kernel is not in the list");
    constexpr bool kMatches[] = {std::is_same_v<Kernel, Kernels>...};
    uint32_t place = 0;
    while (!kMatches[place]) ++place;
    return place;
  }

  static constexpr uint64_t Fingerprint() {
    uint64_t hash = 0;
    for (const char letter : TRAINSHED_VERSION) hash = hash * 1000003 + letter;
    ((hash = hash * 1000003 + sizeof(Kernels)), ...);
    return hash;
  }

  template <class... Others>
  constexpr KernelList<Kernels..., Others...> operator+(KernelList<Others...>) const {
    return {};
  }
};

}  // namespace trainshed::trainer::gpu
