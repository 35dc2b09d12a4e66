#pragma once

#include <memory>
#include <string>

#include "text/json.h"

namespace sluice {

// Each value costs the engine time and memory. One that is rendered takes several tokens, so this is more than fits in
// a window of a million.
inline constexpr int kMaxTemplateValues = 500'000;

// A Jinja template with transformers' settings, run by llama.cpp's engine. render() may be called from any thread.
//
// Where the engine still differs from Python's, in ways that only an edited template would meet: printing `none`, a
// list or an object needs `| string`; a `set` in a loop lasts into the next pass; a macro sees its caller's variables;
// strings are indexed by byte and have only ASCII case; and a single character before the template's first tag is lost.
class JinjaTemplate {
 public:
  // Throws Error if the source does not parse.
  explicit JinjaTemplate(const std::string& source);
  ~JinjaTemplate();

  // `variables` is an object. Throws Error if the template fails or calls raise_exception.
  std::string render(const Json& variables) const;

 private:
  struct Impl;
  std::unique_ptr<const Impl> impl_;
};

}  // namespace sluice
