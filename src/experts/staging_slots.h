#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "device/device.h"
#include "experts/expert_layout.h"
#include "ops/miss_report.h"

namespace sluice::experts {

struct StagedMatrix {
  std::byte* memory = nullptr;
  uint64_t lacking = 0;  // its first bytes, which the CPU multiplied in the device's place
};

// The device's slots for the down matrices of shared misses. A missed expert is often missed again or promoted within a
// step or two, so its matrix stays until the slot is the least recently used, and need not cross the link twice.
//
// It is plain data, like the Directory.
class StagingSlots {
 public:
  // Enough for every lane's misses, and for the promotion that is under way and the one before it.
  static constexpr int kCount = device::kMostLanes * ops::kMostSharedMisses + 2;

  static uint64_t device_bytes(const ExpertLayout& layout);

  StagingSlots() = default;
  StagingSlots(const ExpertLayout& layout, std::byte* memory);

  // Holds the slot that has the expert's down matrix, if one has.
  std::optional<StagedMatrix> hold(ExpertId expert);
  // Holds a slot for the caller to fill with it. Others find it there once the caller has released the slot.
  std::byte* take(ExpertId expert);
  // With what the caller has made of the matrix.
  void release(const StagedMatrix& matrix);

 private:
  static constexpr uint64_t kEmpty = UINT64_MAX;

  struct Slot {
    std::byte* memory = nullptr;
    ExpertId expert = 0;
    uint64_t lacking = kEmpty;
    int holders = 0;
    int64_t last_use = 0;
  };

  std::array<Slot, kCount> slots_;
  int64_t uses_ = 0;
};

}  // namespace sluice::experts
