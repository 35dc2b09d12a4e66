#include <algorithm>

#include "base/units.h"
#include "ops/cpu/operations.h"

namespace sluice::cpu {

// One byte of each cache line is enough to bring it in.
void read_memory(const Workspace& work, std::span<const std::byte> memory) {
  constexpr size_t kLineBytes = 64;
  constexpr size_t kAheadBytes = 4096;
  work.for_each(static_cast<int64_t>(ceil_div(memory.size(), kMiB)), [&](int64_t piece, int /*thread*/) {
    const size_t end = std::min((piece + 1) * kMiB, memory.size());
    for (size_t offset = piece * kMiB; offset < end; offset += kLineBytes) {
      __builtin_prefetch(&memory[std::min(offset + kAheadBytes, end - 1)], 0, 2);
      [[maybe_unused]] const std::byte value = *static_cast<const volatile std::byte*>(&memory[offset]);
    }
  });
}

}  // namespace sluice::cpu
