#pragma once

#include <cstdint>
#include <functional>

namespace sluice {

// Told how many bytes of a long job are done. It is called often, from any thread but never from two at once, and may
// throw Interrupted to abandon the job.
using Progress = std::function<void(uint64_t done, uint64_t total)>;

}  // namespace sluice
