#include "memory/plan.h"

#include <algorithm>

#include "base/architecture.h"
#include "base/fail.h"
#include "base/numeric.h"
#include "base/units.h"

namespace sluice {
namespace {

// For the driver's graphs and kernel code, or for the loader's buffers and the server.
constexpr uint64_t kHeadroomBytes = 512 * kMiB;

uint64_t pages_for(int tokens) { return ceil_div<uint64_t>(tokens, kBlockTokens); }

uint64_t fixed_bytes(const MemoryNeeds& needs) { return needs.weight_bytes + needs.scratch_bytes + kHeadroomBytes; }

std::string advice(const MemoryNeeds& needs) {
  if (fixed_bytes(needs) + needs.page_bytes <= needs.free_bytes) {
    const uint64_t pages = (needs.free_bytes - fixed_bytes(needs)) / needs.page_bytes;
    return fmt::format("; lower --max-model-len to {} or less", pages * kBlockTokens);
  }
  if (needs.weight_bytes + kHeadroomBytes + needs.page_bytes < needs.free_bytes) {
    return "; lower --max-num-batched-tokens or --max-num-seqs";
  }
  return needs.is_gpu ? "; --device cpu uses host memory instead" : "";
}

[[noreturn]] void refuse(const MemoryNeeds& needs, uint64_t cache_bytes) {
  const uint64_t fixed = fixed_bytes(needs);
  fail("the model does not fit: it needs {} (weights {}, cache {}, scratch {}) and {} has {} free, {} short{}",
       format_bytes(fixed + cache_bytes), format_bytes(needs.weight_bytes), format_bytes(cache_bytes),
       format_bytes(needs.scratch_bytes + kHeadroomBytes), needs.is_gpu ? needs.device : "host memory",
       format_bytes(needs.free_bytes), format_bytes(fixed + cache_bytes - needs.free_bytes), advice(needs));
}

}  // namespace

MemoryPlan plan_memory(const MemoryNeeds& needs) {
  if (needs.window && *needs.window > needs.longest_window) {
    fail("--max-model-len {} is above the model's limit of {} tokens", *needs.window, needs.longest_window);
  }
  const uint64_t fixed = fixed_bytes(needs);
  const uint64_t fewest = pages_for(needs.window.value_or(1));
  if (fixed + fewest * needs.page_bytes > needs.free_bytes) refuse(needs, fewest * needs.page_bytes);

  // Unless the chosen window needs it, some is left to others: half of the host's, which everything else lives on.
  const uint64_t spare = needs.free_bytes - fixed;
  const uint64_t offered = std::max(fewest, (needs.is_gpu ? spare / 10 * 9 : spare / 2) / needs.page_bytes);
  const int window =
      needs.window.value_or(static_cast<int>(std::min<uint64_t>(offered * kBlockTokens, needs.longest_window)));
  return {window, static_cast<int>(std::min(offered, pages_for(window) * needs.sequences))};
}

std::string describe(const MemoryNeeds& needs, const MemoryPlan& plan) {
  return fmt::format("memory: weights {}, cache {} ({} tokens, bf16), scratch {}, of {} free; window {} tokens",
                     format_bytes(needs.weight_bytes), format_bytes(plan.pages * needs.page_bytes),
                     int64_t{plan.pages} * kBlockTokens, format_bytes(needs.scratch_bytes),
                     format_bytes(needs.free_bytes), plan.window);
}

}  // namespace sluice
