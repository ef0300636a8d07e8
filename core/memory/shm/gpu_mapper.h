// Maps and unmaps one owner's GPU memory on a thread of its own. The driver may block in those calls, and the
// thread that drives the routes must not. Each owner has a mapper, so a frozen one delays no other's
// mappings.
#pragma once

#include <vector>

#include "base/fd.h"
#include "gpu/background.h"
#include "gpu/vendor.h"

namespace viceroy::memory::shm {

class GpuMapper {
 public:
  struct Result {
    enum class Kind : std::uint8_t { kMapped, kRefused, kTimedOut, kUnmapped };
    std::uint64_t id;
    Kind kind;
    std::byte* data = nullptr;
  };

  // The owner may free its memory once `socket` closes, so the mapper holds it until all is unmapped. It
  // signals the eventfd `wake` after each result.
  GpuMapper(std::shared_ptr<const Fd> socket, std::shared_ptr<const Fd> wake);
  GpuMapper(const GpuMapper&) = delete;
  ~GpuMapper();

  // The caller chooses an id for each mapping. Every call but `add_segment` leads to one result.
  void open(std::uint64_t id, int device, const gpu::IpcHandle& handle, std::uint64_t offset);
  void add_segment(std::uint64_t id, int device, Fd segment, std::size_t size);
  void map_segments(std::uint64_t id, std::uint64_t offset);
  void unmap(std::uint64_t id);

  std::vector<Result> take_results();

 private:
  struct State;
  std::shared_ptr<State> state_;
  gpu::BackgroundCalls calls_;
};

}  // namespace viceroy::memory::shm
