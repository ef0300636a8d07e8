// Clearing fresh pages takes the kernel longer than filling them takes a healer, so a second thread shares
// that work. It starts from the end, since two threads that meet at a page would both clear one.
#pragma once

#include <atomic>
#include <ranges>
#include <vector>

#include "base/pages.h"
#include "memory/span.h"
#include "platform/platform.h"

namespace viceroy::ft {

class Prefaulter {
 public:
  static constexpr std::size_t kLeastBytes = 32 << 20;  // For which a thread is worth its start.

  Prefaulter(Platform& platform, std::vector<memory::Span> spans)
      : thread_(platform.start_thread([this, spans = std::move(spans)] {
          for (const memory::Span& span : spans | std::views::reverse) {
            if (!stopped_) populate(span.data, span.size);
          }
        })) {}
  ~Prefaulter() { stopped_ = true; }

 private:
  std::atomic<bool> stopped_ = false;
  const std::unique_ptr<Thread> thread_;
};

}  // namespace viceroy::ft
