// Advice about fresh memory. Faulting its pages in one by one costs three times as much as filling them.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <memory>

namespace viceroy {

inline void advise(void* start, std::size_t size, int advice) {
  static const auto page = static_cast<std::size_t>(::getpagesize());
  if (std::align(page, page, start, size)) ::madvise(start, size / page * page, advice);
}

inline void use_huge_pages(void* start, std::size_t size) {
  constexpr std::size_t kHugePage = 2 << 20;
  if (size >= kHugePage) advise(start, size, MADV_HUGEPAGE);
}

inline void populate(void* start, std::size_t size) {
  constexpr int kPopulate = 23;  // MADV_POPULATE_WRITE, which older kernels refuse and older headers lack.
  advise(start, size, kPopulate);
}

}  // namespace viceroy
