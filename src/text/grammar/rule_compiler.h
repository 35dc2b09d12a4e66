#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "text/conversation.h"
#include "text/grammar/reply_constraint.h"
#include "text/reply_rules.h"

namespace sluice {

inline constexpr size_t kGrammarCacheBytes = size_t{256} << 20;

// While one exists, RuleCompiler does no slow work on its thread, and throws WouldCompile instead. The caller then
// starts again on a thread that can wait.
class NoCompiling {
 public:
  NoCompiling();
  ~NoCompiling();
  NoCompiling(const NoCompiling&) = delete;
  NoCompiling& operator=(const NoCompiling&) = delete;
};

// Not a std::exception, so that it passes the handlers that turn those into answers.
struct WouldCompile {};

// Turns ReplyRules into grammars for one tokenizer, and keeps those that were used last. It costs nothing until a
// request needs it. Any thread may use it. It must outlive what it returns, and the tokenizer must outlive it.
class RuleCompiler {
 public:
  explicit RuleCompiler(const Tokenizer& tokenizer, size_t cache_bytes = kGrammarCacheBytes);
  ~RuleCompiler();
  RuleCompiler(const RuleCompiler&) = delete;
  RuleCompiler& operator=(const RuleCompiler&) = delete;

  // Throws InvalidInput for the field that cannot be enforced.
  CompiledRules compile(const ReplyRules& rules, std::span<const Tool> tools) const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace sluice
