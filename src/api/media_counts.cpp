#include "api/media_counts.h"

#include <sstream>
#include <string>

#include "api/field.h"
#include "api/wire.h"
#include "base/fail.h"
#include "text/scan.h"

namespace sluice {
namespace {

constexpr std::string_view kForms = R"(write it as {"image": 8, "video": 1} or as image=8,video=1)";

Json parse_counts(std::string_view text) {
  if (trimmed(text).starts_with('{')) return parse_json(text, "");
  Json counts = Json::object();
  std::istringstream list{std::string(text)};
  for (std::string pair; std::getline(list, pair, ',');) {
    const size_t equals = pair.find('=');
    if (equals == std::string::npos) fail("{}", kForms);
    counts[std::string(trimmed(pair.substr(0, equals)))] = parse_json(pair.substr(equals + 1), "");
  }
  return counts;
}

}  // namespace

void read_media_counts(std::string_view text, MediaOptions& options) {
  const Field counts = Field::parse_body(to_text(parse_counts(text)));
  for (const auto& [kind, count] : counts.json().items()) {
    // The model hears nothing, but configurations that serve several models name audio too.
    if (kind != "image" && kind != "video" && kind != "audio") fail("there is no kind '{}': {}", kind, kForms);
  }
  for (auto [name, most] : {std::pair("image", &options.most_images), std::pair("video", &options.most_videos)}) {
    // vLLM's other keys, such as `width`, only guide its profiling.
    const Field count = counts[name].is_object() ? counts[name]["count"] : counts[name];
    if (count) *most = static_cast<int>(count.integer(0, kMostMediaOfAKind));
  }
}

}  // namespace sluice
