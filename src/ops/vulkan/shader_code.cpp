#include "ops/vulkan/shader_code.h"

namespace sluice::ops::vulkan {

namespace {

// An instruction's first word holds its length and its opcode.
constexpr size_t kHeaderWords = 5;

}  // namespace

void keep_loops(std::span<uint32_t> module) {
  constexpr uint32_t kOpLoopMerge = 246;
  constexpr uint32_t kUnroll = 1;
  constexpr uint32_t kDontUnroll = 2;
  for (size_t at = kHeaderWords; at < module.size(); at += module[at] >> 16) {
    if ((module[at] & 0xFFFF) == kOpLoopMerge && module[at + 3] == kUnroll) module[at + 3] = kDontUnroll;
  }
}

std::vector<uint32_t> with_precise_fmas(std::span<const uint32_t> module) {
  constexpr uint32_t kOpExtInst = 12;
  constexpr uint32_t kOpDecorate = 71;
  constexpr uint32_t kFma = 50;
  constexpr uint32_t kNoContraction = 42;

  std::vector<uint32_t> decorations;
  size_t among_decorations = 0;
  for (size_t at = kHeaderWords; at < module.size(); at += module[at] >> 16) {
    const uint32_t opcode = module[at] & 0xFFFF;
    if (opcode == kOpDecorate) among_decorations = at;
    if (opcode == kOpExtInst && module[at + 4] == kFma) {
      decorations.insert(decorations.end(), {3 << 16 | kOpDecorate, module[at + 2], kNoContraction});
    }
  }
  std::vector<uint32_t> words(module.begin(), module.end());
  words.insert(words.begin() + static_cast<ptrdiff_t>(among_decorations), decorations.begin(), decorations.end());
  return words;
}

}  // namespace sluice::ops::vulkan
