#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace sluice::hub {

// A model on a Hugging Face hub. Its parts are safe to use in a path.
struct HubName {
  std::string repository;         // ORG/NAME
  std::string revision = "main";  // a branch, a tag or a commit
  std::string quantisation;       // which set of GGUF files, or empty

  std::string text() const {
    return repository + (quantisation.empty() ? "" : ':' + quantisation) + (revision == "main" ? "" : '@' + revision);
  }
};

// Reads ORG/NAME, which :QUANT and @REVISION may follow in either order, by the hub's own rules for names.
std::optional<HubName> parse_hub_name(std::string_view text);

struct HubSettings {
  std::string endpoint;  // with no slash at its end
  std::string token;     // or empty
  std::filesystem::path cache;
  bool offline = false;
};

// From the variables and the token file that Hugging Face's own client reads, in its order.
HubSettings read_hub_settings();

}  // namespace sluice::hub
