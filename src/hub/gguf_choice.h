#pragma once

// A repository of GGUF files holds many quantisations of one model, of which one is wanted.

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "hub/listing.h"
#include "hub/settings.h"

namespace sluice::hub {

struct GgufChoice {
  std::string quantisation;
  std::vector<HubFile> files;  // its parts in order, and then its side files
};

// Empty for a name without a quantisation, unless the repository has GGUF files and no safetensors. Throws with the
// choices, if the name does not make one.
std::optional<GgufChoice> choose_gguf(const HubName& name, std::span<const HubFile> files);

}  // namespace sluice::hub
