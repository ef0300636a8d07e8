// One rank's part of a point, as it lies in a buffer: a header, the tensors, and a manifest.
//
// The header has a checksum of itself and of the manifest, and the manifest has those that the tensors had
// before they were copied. So a part that is torn, damaged or wrongly rebuilt never passes for a whole one.
#pragma once

#include <functional>

#include "memory/processor.h"
#include "snapshot/buffer.h"
#include "snapshot/points.h"

namespace viceroy::snapshot {

// The checksum of the next `size` bytes of a tensor.
struct Check {
  std::uint64_t size = 0;
  std::uint64_t sum = 0;
  VICEROY_FIELDS(size, sum)
  bool operator==(const Check&) const = default;
};

struct Tensor {
  memory::Span span;
  std::vector<Check> checks;  // Of all its bytes, if the caller has them already.
  bool shared = false;        // Every rank has the same, so one copy is enough.
};

struct Entry {
  std::uint64_t offset = 0;  // Zero if another rank holds the bytes.
  std::uint64_t size = 0;
  std::vector<Check> checks;
  std::optional<Rank> holder;  // Of a tensor that only one rank's part has.
  VICEROY_FIELDS(offset, size, checks, holder)
  bool operator==(const Entry&) const = default;
};

struct Manifest {
  std::vector<Entry> entries;
  std::string blob;
  VICEROY_FIELDS(entries, blob)
};

// A parity buffer begins with one too, and has no manifest.
struct Header {
  Point point;
  std::uint64_t layout = 0;
  std::uint64_t size = 0;  // With the header itself.
  std::uint64_t manifest_offset = 0;
  std::uint64_t manifest_checksum = 0;
};
inline constexpr std::size_t kHeaderBytes = 4096;

void seal(Buffer& buffer, const Header& header);
void unseal(Buffer& buffer);
std::optional<Header> read_header(const Buffer& buffer);
std::optional<Manifest> read_manifest(const Buffer& buffer, const Header& header);

// Called between the blocks of a copy. It may throw.
using Progress = std::function<void()>;

void add_checks(std::vector<Tensor>& tensors, memory::Processors& processors);
// Nothing if no tensor is shared.
std::optional<std::uint64_t> shared_digest(const std::vector<Tensor>& tensors);

// Where the tensors go. With `ranks` above one, the shared ones are dealt among that many.
struct Layout {
  Layout(const std::vector<Tensor>& tensors, std::string_view blob, Rank rank, std::size_t ranks);
  std::size_t size() const { return manifest_offset + manifest.size(); }

  std::vector<Entry> entries;
  std::size_t manifest_offset = kHeaderBytes;
  std::string manifest;
};

// Writes all but the header. A tensor is skipped if `present`, the buffer's entries so far, has it unchanged.
void write_part(Buffer& buffer, const Layout& layout, const std::vector<Tensor>& tensors,
                const std::vector<Entry>& present, memory::Processors& processors, const Progress& progress);
// Fills those tensors whose bytes the part has. Their sizes must be the entries'.
void read_part(Buffer& buffer, const std::vector<Entry>& entries, const std::vector<memory::Span>& tensors,
               memory::Processors& processors, const Progress& progress);
// Whether the tensors have the entries' checksums. It looks at those in the part, or else at the others.
bool verify(const std::vector<Entry>& entries, const std::vector<memory::Span>& tensors, bool in_part,
            memory::Processors& processors);

}  // namespace viceroy::snapshot
