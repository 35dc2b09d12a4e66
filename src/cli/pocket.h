#pragma once

// The small trained model that comes with the program, and is the default of `serve` and `chat`.

#include <array>
#include <string>
#include <string_view>

#include "checkpoint/checkpoint.h"

namespace sluice {

// These go into a shell's command and into JSON as they are, so they must have no quotes.
inline constexpr auto kPocketPrompts = std::to_array<std::string_view>(
    {"What is 47 + 38?", "Who are you?", "The code word is walrus. What is the code word?"});

// Its folder, in an installed tree or a checkout. Throws if it is in neither.
std::string find_pocket_model();

// Wherever it has been copied to.
bool is_pocket_model(const Checkpoint& checkpoint);

}  // namespace sluice
