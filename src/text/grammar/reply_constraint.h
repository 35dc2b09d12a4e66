#pragma once

#include <memory>
#include <optional>
#include <span>

#include "base/token_constraint.h"
#include "text/grammar/compiled_grammar.h"
#include "text/grammar/reply_tokens.h"

namespace sluice {

// Where a prompt leaves the model.
enum class ReplyStart {
  kUndecided,  // it may reason or not
  kReasoning,
  kContent,
  kPlainText,  // a completion, in which markers mean nothing
};

// For a chat prompt that is not empty and does not end inside a message.
ReplyStart start_after(std::span<const TokenId> prompt, const Tokenizer& tokenizer);

// ReplyRules, ready to enforce.
struct CompiledRules {
  std::shared_ptr<const ReplyTokens> tokens;  // null if there is nothing to enforce
  std::optional<CompiledGrammar> format;
  std::optional<CompiledGrammar> calls;
  bool must_call = false;
  bool calls_are_free = true;  // if not, the only calls are those of `calls`
  std::optional<int> thinking_budget;
};

// Empty if there is nothing to enforce. Reasoning and free content are only watched for markers; the grammars begin
// where the content or the calls do. A constraint's sets are for exactly the tokenizer's tokens.
ConstraintMaker constraint_for(const CompiledRules& rules, ReplyStart start);

}  // namespace sluice
