#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "checkpoint/manifest.h"
#include "checkpoint/publications.h"

namespace sluice {

struct Conversion {
  std::filesystem::path source;
  std::filesystem::path output;
  std::optional<CheckpointFormat> format;  // kFp8, kMix34 or kMix256k
  std::map<int, Coding> layers;  // without one: the layers whose routed experts become affine; the rest is copied
  std::optional<std::filesystem::path> dflash2;
  std::optional<std::string> revision;  // of the source; otherwise as the Hugging Face cache has it
};

// Reads a list such as "3-10:3,50:4g128". Throws InvalidInput.
std::map<int, Coding> parse_layer_bits(const std::string& text);

// The same source and conversion give the same bytes. After an interruption or a failure the output does not open, and
// the same call goes on from its last whole file. A weight that cannot be converted leaves nothing.
Manifest convert_checkpoint(const Conversion& conversion, const Progress& writing, const Progress& hashing);

}  // namespace sluice
