#include "snapshot/parity.h"

#include <algorithm>

namespace viceroy::snapshot {
namespace {

constexpr std::size_t kChunkBytes = 1 << 20;
constexpr std::size_t kLanes = 24;
constexpr std::size_t kLine = 64;

// A stripe in another rank's buffer. It ends early where the place does.
struct Source {
  Rank owner;
  Place place;
  std::size_t offset;
};

// The inner loop has a fixed length, so that the compiler turns it into vector code.
void xor_into(std::byte* to, const std::byte* from, std::size_t size) {
  std::size_t done = 0;
  for (std::uint64_t own[kLine / 8], other[kLine / 8]; done + kLine <= size; done += kLine) {
    std::memcpy(own, to + done, kLine);
    std::memcpy(other, from + done, kLine);
    for (std::size_t word = 0; word < kLine / 8; ++word) own[word] ^= other[word];
    std::memcpy(to + done, own, kLine);
  }
  for (; done < size; ++done) to[done] ^= from[done];
}

// Writes the XOR of the sources to `size` bytes of the buffer, from `start` on. Returns the bytes read.
std::size_t combine(const std::vector<Source>& sources, Buffer& buffer, std::size_t start, std::size_t size,
                    Reads& reads, const Progress& progress) {
  struct Chunk {
    const Source* source;
    std::size_t offset;
    std::size_t size;
  };
  std::vector<Chunk> chunks;
  for (std::size_t offset = 0; offset < size; offset += kChunkBytes) {
    for (const Source& source : sources) {
      const std::size_t first = source.offset + offset;
      if (first < source.place.size)
        chunks.push_back(
            {&source, offset, std::min({kChunkBytes, size - offset, source.place.size - first})});
    }
  }
  const std::size_t lane_bytes = std::min(kChunkBytes, size);
  const auto scratch = std::make_unique_for_overwrite<std::byte[]>(kLanes * lane_bytes);
  std::byte* const target = buffer.bytes().data + start;
  // Clearing keeps just ahead of the chunks, so that their memory is still in the cache for the XOR.
  std::size_t cleared = 0, bytes = 0;
  const auto clear_until = [&](std::size_t end) {
    while (cleared < end) {
      const std::size_t count = std::min(buffer.block_from(start + cleared).size, end - cleared);
      std::memset(target + cleared, 0, count);
      cleared += count;
    }
  };
  const auto make = [&](std::size_t index, std::size_t lane) {
    const auto& [source, offset, count] = chunks[index];
    const memory::Span into{scratch.get() + lane * lane_bytes, count};
    return Reads::Wanted{source->owner, Peers::read_of(source->place, source->offset + offset, into)};
  };
  reads.run(chunks.size(), kLanes, make, [&](std::size_t index, std::size_t lane) {
    const Chunk& chunk = chunks[index];
    clear_until(chunk.offset + chunk.size);
    xor_into(target + chunk.offset, scratch.get() + lane * lane_bytes, chunk.size);
    bytes += chunk.size;
    progress();
  });
  clear_until(size);
  return bytes;
}

std::size_t place_of(const SetView& set) {
  return std::ranges::find(set.ranks, set.self) - set.ranks.begin();
}

// Where the stripe begins that the member at `owner` has cut for the member at `holder`.
std::size_t stripe_start(std::size_t owner, std::size_t holder, std::size_t stripe) {
  return (holder < owner ? holder : holder - 1) * stripe;
}

// The stripes in the parity of the member at `holder`, without this rank's own.
std::vector<Source> stripes_for(const SetView& set, std::size_t holder, std::size_t stripe) {
  std::vector<Source> sources;
  for (std::size_t owner = 0; owner < set.ranks.size(); ++owner) {
    if (owner != holder && set.ranks[owner] != set.self)
      sources.push_back({set.ranks[owner], set.offers[owner].part, stripe_start(owner, holder, stripe)});
  }
  return sources;
}

}  // namespace

std::size_t compute_parity(const SetView& set, Buffer& parity, Reads& reads) {
  std::size_t longest = 0;
  for (const Offer& offer : set.offers) longest = std::max(longest, offer.part.size);
  const std::size_t stripe = (longest / (set.ranks.size() - 1) / kLine + 1) * kLine;
  parity.reserve(kHeaderBytes + stripe);
  combine(stripes_for(set, place_of(set), stripe), parity, kHeaderBytes, stripe, reads, [] {});
  return kHeaderBytes + stripe;
}

std::size_t rebuild_part(const SetView& set, Buffer& part, Reads& reads, const Progress& progress) {
  const std::size_t own = place_of(set), stripe = set.offers[own == 0 ? 1 : 0].parity.size - kHeaderBytes;
  part.reserve((set.ranks.size() - 1) * stripe);
  std::size_t bytes = 0;
  for (std::size_t holder = 0; holder < set.ranks.size(); ++holder) {
    if (holder == own) continue;
    std::vector<Source> sources = stripes_for(set, holder, stripe);
    sources.push_back({set.ranks[holder], set.offers[holder].parity, kHeaderBytes});
    bytes += combine(sources, part, stripe_start(own, holder, stripe), stripe, reads, progress);
  }
  return bytes;
}

}  // namespace viceroy::snapshot
