// The keys and slots under which a rank offers its memory. Peers read by these numbers, so all must agree on
// them.
#pragma once

#include "memory/transport.h"

namespace viceroy::ft {

inline constexpr memory::Key kSendBufferKey = 0;
inline constexpr memory::Key kSnapshotKey = 1;
inline constexpr memory::Key kResultKey = 2;
inline constexpr memory::Key kProbeKey = 3;
inline constexpr memory::Key kAnnouncementsKey = 4;
inline constexpr memory::Key kFirstStateKey = 8;

inline constexpr memory::Slot kStateSlot = 0;
inline constexpr memory::Slot kSnapshotSlot = 1;
inline constexpr memory::Slot kLocalStateSlot = 2;
inline constexpr memory::Slot kCommittedSlot = 3;  // The result, as followers read it.
inline constexpr memory::Slot kProbeSlot = 4;
inline constexpr memory::Slot kFirstAnnouncementSlot = 8;
inline constexpr memory::Slot kMaxBuckets = 4096;
inline constexpr memory::Slot kFirstSendSlot = 16;
inline constexpr memory::Slot kFirstResultSlot = kFirstSendSlot + kMaxBuckets;
inline constexpr memory::Slot kMaxSegments = 32768;  // Of the result.
static_assert(kFirstResultSlot + kMaxSegments <= memory::kSlots);

// The even version that a slot holds while its bytes are those of the attempt, state or update with this
// number.
constexpr memory::Version slot_version(std::uint64_t number) { return 2 * (number + 1); }

}  // namespace viceroy::ft
