// The memory in which a rank's snapshots outlive its processes.
#pragma once

#include "scheduler.h"
#include "snapshot/snapshots.h"

namespace viceroy::simulation {

class HostMemory {
 public:
  struct File {
    std::vector<std::byte> bytes = std::vector<std::byte>(kCapacity);
    std::size_t size = 0;
  };

  // Gives the options their buffers. Each block takes `block_time`, so a process can die inside a copy.
  void open(snapshot::Options& options, Scheduler& scheduler, const Process& process, Duration block_time) {
    for (const auto& file : files) {
      auto& buffers = options.slots.size() < snapshot::kMostSlots ? options.slots : options.parities;
      buffers.push_back(std::make_unique<Buffer>(file, scheduler, process, block_time));
    }
  }

  std::array<std::shared_ptr<File>, snapshot::kMostSlots + snapshot::kParityBuffers> files = [] {
    decltype(files) made;
    for (auto& file : made) file = std::make_shared<File>();
    return made;
  }();

 private:
  static constexpr std::size_t kCapacity = 64 << 10;
  static constexpr std::size_t kBlockBytes = 1 << 10;

  class Buffer final : public snapshot::Buffer {
   public:
    Buffer(std::shared_ptr<File> file, Scheduler& scheduler, const Process& process, Duration block_time)
        : file_(std::move(file)), scheduler_(scheduler), process_(process), block_time_(block_time) {}

    memory::Span bytes() const override { return {file_->bytes.data(), file_->size}; }
    void reserve(std::size_t size) override {
      VICEROY_CHECK(size <= kCapacity);
      file_->size = std::max(file_->size, size);
    }
    bool ready() const override { return true; }
    memory::Span block_from(std::size_t offset) override {
      VICEROY_CHECK(offset < file_->size);
      scheduler_.sleep(block_time_);
      if (process_.dead) throw std::runtime_error("killed");
      return bytes().part(offset, std::min(file_->size - offset, kBlockBytes - offset % kBlockBytes));
    }

   private:
    const std::shared_ptr<File> file_;
    Scheduler& scheduler_;
    const Process& process_;
    const Duration block_time_;
  };
};

}  // namespace viceroy::simulation
