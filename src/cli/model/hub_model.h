#pragma once

// A MODEL argument may be the name of a model on the Hugging Face hub. A path that exists always comes first.

#include <array>
#include <functional>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/checkpoint.h"
#include "hub/settings.h"

namespace sluice::cli {

// Empty unless `model` has the form of a name and no such path exists.
std::optional<hub::HubName> as_hub_name(const std::string& model);

// These two turn a name into its folder in the hub's cache, or its first GGUF file, and return anything else as it is.
// A name stands for the commit that was fetched last, and the network is used only if that lacks something. A stop
// signal abandons a download. Before any weights are fetched, `approve` is given the folder with its configs, or for a
// published set of GGUF files a synthetic model in its types, and may throw.
using DownloadApproval = std::function<void(const std::string& folder)>;
std::string find_model(const std::string& model, const DownloadApproval& approve = {});
std::string find_drafter(const std::string& drafter);
// Fetches only those of `paths` that the repository has, so the weights may be absent.
std::string find_model_files(const std::string& model, std::initializer_list<std::string_view> paths);

// Brings the cache up to date with the hub, and returns the folder. With `verify`, it hashes what is there first.
std::string pull_model(const hub::HubName& name, bool verify);

// Throws unless every cached file has the hub's hash. Returns a line that says so.
std::string verify_cached_model(const hub::HubName& name);

// Pocket is the small trained model that comes with the program, and is the default of `serve` and `chat`. These
// prompts work on it. They go into a shell's command and into JSON as they are, so they must have no quotes.
inline constexpr auto kPocketPrompts = std::to_array<std::string_view>(
    {"What is 47 + 38?", "Who are you?", "The code word is walrus. What is the code word?"});

// Pocket's folder, in an installed tree or a checkout. Throws if it is in neither.
std::string find_pocket_model();

// True for any copy of Pocket, in whatever folder.
bool is_pocket_model(const checkpoint::Checkpoint& checkpoint);

}  // namespace sluice::cli
