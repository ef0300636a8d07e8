#include "snapshot/part.h"

#include <algorithm>

namespace viceroy::snapshot {
namespace {

constexpr std::size_t kAlignment = 64;
// A GPU does its copies in order, and the script's own small ones must not wait behind all of a snapshot.
constexpr std::size_t kBytesInFlight = 64 << 20;

struct Sealed {
  Header header;
  std::uint64_t checksum;
};

// Copies between tensors and a buffer, block by block.
class Copier {
 public:
  Copier(Buffer& buffer, memory::Processors& processors, const Progress& progress)
      : buffer_(buffer), processors_(processors), progress_(progress) {}

  void copy(memory::Span tensor, std::size_t offset, bool into_buffer) {
    for (std::size_t done = 0; done < tensor.size;) {
      const memory::Span block = buffer_.block_from(offset + done);
      const std::size_t size = std::min(block.size, tensor.size - done);
      memory::Processor& processor = processors_[tensor.device];
      into_buffer ? processor.copy_past_cache(block.data, tensor.data + done, size)
                  : processor.copy(tensor.data + done, block.data, size);
      done += size;
      in_flight_ += size;
      if (in_flight_ >= kBytesInFlight) wait();
    }
  }

  void wait() {
    in_flight_ = 0;
    processors_.wait();
    progress_();
  }

 private:
  Buffer& buffer_;
  memory::Processors& processors_;
  const Progress& progress_;
  std::size_t in_flight_ = 0;
};

}  // namespace

void seal(Buffer& buffer, const Header& header) {
  const Sealed sealed{header, memory::checksum(&header, sizeof header)};
  std::memcpy(buffer.block_from(0).data, &sealed, sizeof sealed);
}

void unseal(Buffer& buffer) {
  if (buffer.bytes().size >= kHeaderBytes) std::memset(buffer.bytes().data, 0, sizeof(Sealed));
}

std::optional<Header> read_header(const Buffer& buffer) {
  const memory::Span bytes = buffer.bytes();
  if (bytes.size < kHeaderBytes) return {};
  Sealed sealed;
  std::memcpy(&sealed, bytes.data, sizeof sealed);
  const Header& header = sealed.header;
  const bool fits = header.size >= kHeaderBytes && header.size <= bytes.size;
  if (!fits || sealed.checksum != memory::checksum(&header, sizeof header)) return {};
  return header;
}

std::optional<Manifest> read_manifest(const Buffer& buffer, const Header& header) {
  // The copy is what is checked and decoded: a process that has outlived its kill may still write here.
  const std::string bytes(reinterpret_cast<const char*>(buffer.bytes().data) + header.manifest_offset,
                          header.size - header.manifest_offset);
  if (memory::checksum(bytes.data(), bytes.size()) != header.manifest_checksum) return {};
  return wire::decode<Manifest>(bytes);
}

void add_checks(std::vector<Tensor>& tensors, memory::Processors& processors) {
  std::vector<Tensor*> unchecked;
  std::vector<memory::Span> spans;
  for (Tensor& tensor : tensors) {
    if (!tensor.checks.empty() || tensor.span.size == 0) continue;
    unchecked.push_back(&tensor);
    spans.push_back(tensor.span);
  }
  const std::vector<std::uint64_t> sums = processors.checksums(spans);
  for (std::size_t index = 0; index < sums.size(); ++index)
    unchecked[index]->checks = {{spans[index].size, sums[index]}};
}

std::optional<std::uint64_t> shared_digest(const std::vector<Tensor>& tensors) {
  std::string all;
  for (const Tensor& tensor : tensors) {
    if (tensor.shared) wire::put(all, tensor.checks);
  }
  return all.empty() ? std::nullopt : std::optional(memory::checksum(all.data(), all.size()));
}

Layout::Layout(const std::vector<Tensor>& tensors, std::string_view blob, Rank rank, std::size_t ranks) {
  std::vector<std::size_t> loads(ranks);
  for (const Tensor& tensor : tensors) {
    Entry& entry = entries.emplace_back(Entry{.size = tensor.span.size, .checks = tensor.checks});
    if (tensor.shared && ranks > 1) {
      const auto least = std::ranges::min_element(loads);
      *least += entry.size;
      entry.holder = static_cast<Rank>(least - loads.begin());
    }
    if (entry.holder.value_or(rank) != rank) continue;
    entry.offset = manifest_offset;
    manifest_offset += (entry.size + kAlignment - 1) / kAlignment * kAlignment;
  }
  manifest = wire::encode(Manifest{entries, std::string(blob)});
}

void write_part(Buffer& buffer, const Layout& layout, const std::vector<Tensor>& tensors,
                const std::vector<Entry>& present, memory::Processors& processors, const Progress& progress) {
  Copier copier(buffer, processors, progress);
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const Entry& entry = layout.entries[index];
    if (entry.offset != 0 && (index >= present.size() || present[index] != entry))
      copier.copy(tensors[index].span, entry.offset, true);
  }
  copier.wait();
  std::memcpy(buffer.bytes().data + layout.manifest_offset, layout.manifest.data(), layout.manifest.size());
}

void read_part(Buffer& buffer, const std::vector<Entry>& entries, const std::vector<memory::Span>& tensors,
               memory::Processors& processors, const Progress& progress) {
  Copier copier(buffer, processors, progress);
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    if (entries[index].offset != 0) copier.copy(tensors[index], entries[index].offset, false);
  }
  copier.wait();
}

bool verify(const std::vector<Entry>& entries, const std::vector<memory::Span>& tensors, bool in_part,
            memory::Processors& processors) {
  std::vector<memory::Span> spans;
  std::vector<std::uint64_t> expected;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    if ((entries[index].offset != 0) != in_part) continue;
    std::size_t offset = 0;
    for (const auto& [size, sum] : entries[index].checks) {
      spans.push_back(tensors[index].part(offset, size));
      expected.push_back(sum);
      offset += size;
    }
    VICEROY_CHECK(offset == tensors[index].size);
  }
  return processors.checksums(spans) == expected;
}

}  // namespace viceroy::snapshot
