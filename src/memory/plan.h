#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace sluice {

// What a model needs of one device, known from the headers alone.
struct MemoryNeeds {
  std::string device;  // its name, for messages
  bool is_gpu = false;
  uint64_t free_bytes = 0;
  uint64_t weight_bytes = 0;
  uint64_t scratch_bytes = 0;
  uint64_t page_bytes = 0;
  int longest_window = 0;     // the model's own limit
  std::optional<int> window;  // if the user chose one
  int sequences = 0;
};

struct MemoryPlan {
  int window = 0;
  int pages = 0;  // always enough for one sequence to fill the window
};

// Throws an Error that gives the shortfall when the model, or the chosen window, does not fit.
MemoryPlan plan_memory(const MemoryNeeds& needs);

std::string describe(const MemoryNeeds& needs, const MemoryPlan& plan);

}  // namespace sluice
