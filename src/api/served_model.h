#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <limits>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "api/monitoring/metrics.h"
#include "api/prompt/next_turn.h"
#include "api/request/memory.h"
#include "api/request/unknown_fields.h"
#include "api/responses/store.h"
#include "api/rollout/adapter_names.h"
#include "api/rollout/settings.h"
#include "checkpoint/config/config.h"
#include "engine/generator.h"
#include "media/media_reader.h"
#include "text/constraint/rule_compiler.h"
#include "text/parser/repetition.h"
#include "text/template/chat_template.h"
#include "text/tokenizer/tokenizer.h"

namespace sluice::api {

inline constexpr int kDefaultMaxQueued = 512;

// For conversations that do not say.
struct ChatDefaults {
  std::optional<text::Thinking> thinking;
  std::optional<std::string> effort;
  std::string variables_json = "{}";
};

// All that the APIs know of the model. It must outlive every Answer.
struct ServedModel {
  std::string name;
  std::vector<std::string> aliases;  // which requests may use too
  const text::Tokenizer& tokenizer;
  const text::ChatTemplate& chat_template;
  engine::Generator& generator;
  checkpoint::GenerationDefaults defaults;
  int max_reply_tokens = std::numeric_limits<int>::max();  // whatever a request asks for
  int64_t created = 0;                                     // seconds since 1970
  ChatDefaults chat_defaults;
  int max_queued = kDefaultMaxQueued;         // replies that may wait, beyond those that the engine can run at once
  text::RepetitionRule repetition;            // for requests that do not say
  std::unique_ptr<media::MediaReader> media;  // null if not even documents are read
  std::string weights = "trained";            // or "pocket" or "random", for the web page to say so
  std::unique_ptr<RequestMemory> request_memory = std::make_unique<RequestMemory>();
  RolloutSettings rollout;

  // Of the base model.
  bool has_name(std::string_view asked) const { return asked == name || std::ranges::count(aliases, asked) > 0; }
  // What a reply gives as its `model`.
  const std::string& name_with(const NamedAdapter& adapter) const { return adapter.loaded ? adapter.name : name; }

  mutable AdapterNames adapters;
  mutable std::mutex admitting;
  mutable std::atomic<int> replies_in_progress = 0;
  mutable Metrics metrics;
  mutable UnknownFields unknown_fields;
  mutable ResponseStore responses;
  text::RuleCompiler rule_compiler{tokenizer};
  mutable TurnPreparer turn_preparer{chat_template, tokenizer, generator};
};

}  // namespace sluice::api
