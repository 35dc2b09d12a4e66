#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace sluice::checkpoint {

// What adapter_config.json says of each module's rank and scale.
class LoraSettings {
 public:
  // Refuses the kinds of adapter that are more than a low-rank update of the untouched base.
  LoraSettings(std::string_view text, const std::string& file_name);
  ~LoraSettings();
  LoraSettings(const LoraSettings&) = delete;
  LoraSettings& operator=(const LoraSettings&) = delete;

  // `module` is PEFT's name for it, or for a parameter that is adapted by itself, that parameter's.
  int rank_of(const std::string& module) const;
  float scale_of(const std::string& module) const;
  // Before 0.19, PEFT gave A and B of stacked experts each other's roles. Their shapes may not show it.
  bool swaps_stacked_experts() const { return swaps_stacked_experts_; }

 private:
  class Patterns;

  std::unique_ptr<const Patterns> ranks_;
  std::unique_ptr<const Patterns> alphas_;
  bool rank_stabilized_ = false;
  bool swaps_stacked_experts_ = false;
};

}  // namespace sluice::checkpoint
