#include "snapshot/buffer.h"

#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "base/pages.h"
#include "gpu/device.h"

namespace viceroy::snapshot {
namespace {

// The driver launches no kernel while it pins a block, so blocks are small.
constexpr std::size_t kBlockBytes = 64 << 20;
// Room for a part to grow a little, as its blob may. It is a whole number of pages on every system.
constexpr std::size_t kGrain = 64 << 10;
constexpr std::size_t kThreads = 4;
// A block takes about 6 ms to pin. In a pause this long, training queues enough kernels to cover that.
constexpr auto kPause = std::chrono::milliseconds(30);

class FileBuffer final : public Buffer {
 public:
  FileBuffer(Fd file, int device)
      : file_(std::move(file)),
        device_(device),
        capacity_(static_cast<std::size_t>(::sysconf(_SC_PHYS_PAGES)) * ::getpagesize()) {
    struct stat status{};
    if (::fstat(file_.get(), &status) != 0) throw_errno("look at a snapshot's file");
    if (status.st_size > 0) map();
    add_blocks(std::min(capacity_, static_cast<std::size_t>(status.st_size)));
  }

  ~FileBuffer() override {
    closing_ = true;
    threads_.clear();
    blocks_.clear();
    if (start_) ::munmap(start_, capacity_);
  }

  memory::Span bytes() const override { return {start_, size_}; }

  void reserve(std::size_t size) override { grow(size, false); }
  void reserve_slowly(std::size_t size) override { grow(size, device_ != memory::kHost); }

  bool ready() const override { return size_ - prepared_ <= kBlockBytes; }

  memory::Span block_from(std::size_t offset) override {
    VICEROY_CHECK(offset < size_);
    Block& block = *std::ranges::upper_bound(blocks_, offset, {}, &Block::end);
    prepare(block);
    return {start_ + offset, block.end - offset};
  }

 private:
  struct Block {
    std::size_t first = 0;
    std::size_t end = 0;
    std::once_flag prepared;
    gpu::Resource pin;
  };

  void grow(std::size_t size, bool slowly) {
    if (size > size_) {
      size = (size / kGrain + 2) * kGrain;
      if (size > capacity_) throw std::runtime_error("a snapshot is larger than the host's memory");
      if (!start_) map();
      if (::ftruncate(file_.get(), static_cast<off_t>(size)) != 0) throw_errno("grow a snapshot's file");
      add_blocks(size);
    }
    const std::lock_guard lock(mutex_);
    slowly_ = slowly;
    if (ready() || next_ == blocks_.size()) return;
    if (working_ == 0) threads_.clear();  // They have left their loops.
    for (; working_ < (slowly ? 1 : kThreads); ++working_) threads_.emplace_back([this] { prepare_all(); });
  }

  // A mapping may reach past the end of its file, so this one serves for any size. It is made only when it is
  // needed, so that a limit on the address space ends the snapshots and not the trainer.
  void map() {
    void* start = ::mmap(nullptr, capacity_, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
    if (start == MAP_FAILED) throw_errno("map a snapshot's file");
    start_ = static_cast<std::byte*>(start);
    for (const int advice : {MADV_DONTFORK, MADV_DONTDUMP, MADV_HUGEPAGE}) advise(start_, capacity_, advice);
  }

  void add_blocks(std::size_t size) {
    const std::lock_guard lock(mutex_);
    while (size_ < size) {
      Block& block = blocks_.emplace_back();
      block.first = size_;
      block.end = size_ = std::min(size, size_ + kBlockBytes);
    }
  }

  void prepare(Block& block) {
    std::call_once(block.prepared, [&] {
      const std::size_t size = block.end - block.first;
      populate(start_ + block.first, size);
      if (device_ != memory::kHost) block.pin = gpu::pin(device_, start_ + block.first, size);
      prepared_ += size;
    });
  }

  void prepare_all() {
    std::unique_lock lock(mutex_);
    while (!closing_ && next_ < blocks_.size()) {
      Block& block = blocks_[next_++];
      const bool pauses = slowly_;
      lock.unlock();
      prepare(block);
      if (pauses) std::this_thread::sleep_for(kPause);
      lock.lock();
    }
    --working_;
  }

  const Fd file_;
  const int device_;
  const std::size_t capacity_;
  std::byte* start_ = nullptr;
  std::size_t size_ = 0;
  std::atomic<std::size_t> prepared_ = 0;
  std::atomic<bool> closing_ = false;

  std::mutex mutex_;  // For these, and for adding to the blocks.
  std::size_t next_ = 0;
  std::size_t working_ = 0;
  bool slowly_ = false;
  std::deque<Block> blocks_;
  std::vector<std::jthread> threads_;
};

}  // namespace

std::unique_ptr<Buffer> map_buffer(Fd file, int device) {
  return std::make_unique<FileBuffer>(std::move(file), device);
}

}  // namespace viceroy::snapshot
