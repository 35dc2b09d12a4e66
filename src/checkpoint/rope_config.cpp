// The mixture of fp32 and fp64 below is transformers'. One bit of a frequency turns the angle at position 10^6 by
// hundredths of a radian, so a more exact table would be a different model.

#include "checkpoint/rope_config.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace sluice {
namespace {

constexpr int kPairs = kRotaryWidth / 2;
constexpr double kLargestFactor = 1024;

double number_or(const JsonValue& value, double absent, double min, double max) {
  return value ? value.number(min, max) : absent;
}

double yarn_amplitude(const JsonValue& yarn, double factor) {
  const auto growth = [&](double weight) { return (0.1 * weight * std::log(factor)) + 1; };
  const double above = number_or(yarn["mscale"], 0, 0, 100);
  const double below = number_or(yarn["mscale_all_dim"], 0, 0, 100);
  const double implied = above != 0 && below != 0 ? growth(above) / growth(below) : growth(1);
  return number_or(yarn["attention_factor"], implied, 0.01, 100);
}

// Pairs that turn many times within the trained window keep their speed, those that turn less than once are slowed by
// the factor, and a ramp joins the two.
void apply_yarn(const JsonValue& yarn, double theta, ModelConfig& config) {
  const JsonValue original = yarn["original_max_position_embeddings"];
  const double trained = original ? original.integer(1, kMaxPositions) : config.max_positions;
  const double factor = yarn["factor"].number(1, kLargestFactor);

  const auto pair_that_turns = [&](const JsonValue& turns, double absent) {
    const double radians = number_or(turns, absent, 1e-3, 1e6) * 2 * std::numbers::pi;
    return kPairs * std::log(trained / radians) / std::log(theta);
  };
  double first = pair_that_turns(yarn["beta_fast"], 32);
  double last = pair_that_turns(yarn["beta_slow"], 1);
  if (first > last) yarn["beta_fast"].or_else(yarn["beta_slow"]).refuse("beta_fast must not be below beta_slow");
  if (!yarn["truncate"] || yarn["truncate"].flag()) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, kRotaryWidth - 1.0);
  if (first == last) last += 0.001;

  for (int pair = 0; pair < kPairs; ++pair) {
    const float ramp = (static_cast<float>(pair) - static_cast<float>(first)) / static_cast<float>(last - first);
    const float kept = 1 - std::clamp(ramp, 0.0F, 1.0F);
    const float slowed = 1 / (static_cast<float>(factor) * rope_period(theta, pair, kPairs));
    float& frequency = config.rope.frequencies[pair];
    frequency = (slowed * (1 - kept)) + (frequency * kept);
  }
  config.rope.amplitude = static_cast<float>(yarn_amplitude(yarn, factor));
  config.max_positions = static_cast<int>(std::clamp<double>(trained * factor, config.max_positions, kMaxPositions));
}

}  // namespace

float rope_period(double theta, int pair, int pairs) {
  return static_cast<float>(std::pow(double{static_cast<float>(theta)}, static_cast<double>(pair) / pairs));
}

void read_rope(const JsonValue& text, ModelConfig& config) {
  // Where a key is in several places, the order of preference is transformers'.
  const JsonValue scaling = text["rope_scaling"].or_else(text["rope_parameters"]);
  const auto find = [&](std::string_view key) {
    const JsonValue nested = scaling[key].or_else(text["rope_parameters"][key]);
    return nested ? nested : text[key];
  };

  constexpr double kRotatedShare = static_cast<double>(kRotaryWidth) / kHeadWidth;
  const JsonValue share = find("partial_rotary_factor");
  if (share) share.number(kRotatedShare, kRotatedShare);
  if (!share || text["rotary_dim"]) text["rotary_dim"].integer(kRotaryWidth, kRotaryWidth);

  const double theta = find("rope_theta").number(2, 1e12);
  for (int pair = 0; pair < kPairs; ++pair) config.rope.frequencies[pair] = 1 / rope_period(theta, pair, kPairs);
  config.max_positions = text["max_position_embeddings"].integer(1, kMaxPositions);

  const JsonValue type = scaling["rope_type"].or_else(scaling["type"]);
  if (!type && !scaling["factor"]) return;
  if (type.text() == "yarn") {
    apply_yarn(scaling, theta, config);
  } else if (type.text() != "default") {
    type.refuse(R"(only "default" and "yarn" are supported)");
  }
}

}  // namespace sluice
