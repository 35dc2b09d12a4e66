#pragma once

#include <optional>
#include <span>
#include <vector>

#include "ops/backend.h"

namespace sluice {

// Holds the routed experts, all in the device's memory. The kernels find them only through a slot table in that memory,
// so recorded work stays valid wherever an expert is put.
class ExpertStore {
 public:
  // `layers` has a shape for each layer with experts.
  static uint64_t bytes_needed(std::span<const std::optional<ExpertShape>> layers, int experts);
  ExpertStore(Backend& backend, std::span<const std::optional<ExpertShape>> layers, int experts);

  // Where the loader writes an expert.
  std::byte* place(int layer, int expert) const;

  // Queues the picked experts. The slots, count and shape in `args` are filled in here.
  void run(int layer, ExpertMlpArgs args) const;

 private:
  struct Layer {
    ExpertShape shape;
    Buffer memory = no_buffer();
    DeviceArray<const std::byte*> slots;
  };

  Backend& backend_;
  int experts_;
  std::vector<Layer> layers_;
};

}  // namespace sluice
