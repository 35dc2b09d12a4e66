#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "text/json/json.h"

namespace sluice::text {

// A value costs the engine up to a kilobyte while it is rendered. The variables and any one entry of a LazyList may
// have this many together.
inline constexpr size_t kMaxTemplateValues = 20'000;
// Of all the LazyLists together. Each costs half a kilobyte for as long as the template runs.
inline constexpr size_t kMaxTemplateEntries = 65'536;

// A variable that is a list of objects, of which the engine holds only a few at a time.
struct LazyList {
  std::string name;
  size_t size = 0;
  std::function<Json(size_t index)> entry;  // is called for each entry before the template runs, and again as needed
};

// A Jinja template with transformers' settings, run by llama.cpp's engine. render() may be called from any thread.
class JinjaTemplate {
 public:
  using Edit = std::function<std::string(std::string_view)>;

  // Each text and string literal of the source passes through `edit` once. Throws Error if the source does not parse,
  // or has a construct that might not give jinja2's result.
  JinjaTemplate(std::string_view source, const Edit& edit);
  ~JinjaTemplate();

  // `variables` is an object. Throws InvalidInput past a limit, and Error if the template fails or calls
  // raise_exception.
  std::string render(const Json& variables, std::span<const LazyList> lists = {}) const;

 private:
  struct Impl;
  std::unique_ptr<const Impl> impl_;
};

}  // namespace sluice::text
