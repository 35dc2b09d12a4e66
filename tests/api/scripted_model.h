#pragma once

#include <condition_variable>
#include <cstddef>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "api/served_model.h"

namespace sluice::api {

// An engine that does only what the test tells it to. Requests are numbered from 0, in order of arrival.
class ScriptedGenerator final : public engine::Generator {
 public:
  static constexpr int kWindow = 4096;
  static constexpr int kVocabulary = 512;

  RequestId submit(engine::GenerationRequest request, Listener listener) override;
  void cancel(RequestId id) override;
  void prepare(engine::GenerationRequest request) override {
    if (on_prepare) on_prepare(request);
  }
  int window() const override { return window_tokens; }
  int concurrency(int /*tokens*/) const override { return 1; }
  int vocabulary() const override { return kVocabulary; }
  std::optional<VisionInput> vision() const override { return vision_input; }
  std::string device() const override { return "a script"; }
  engine::EngineStats stats() const override { return {}; }
  std::optional<std::string> fault() const override;

  // These wait for the request to arrive.
  engine::GenerationRequest request(RequestId id);
  void send(RequestId id, engine::GenerationUpdate update);
  // Sends the tokens, `step` in each update, and ends the request with the last.
  void play(RequestId id, const std::vector<TokenId>& tokens, engine::FinishReason finish, size_t step = 1);

  bool is_cancelled(RequestId id) const;
  bool wait_until_cancelled(RequestId id);
  void break_down(std::string fault);
  // Runs at the start of each submit(), on the caller's thread. Set it before any request.
  std::function<void(const engine::GenerationRequest&)> before_submit;
  int window_tokens = kWindow;  // likewise
  std::optional<VisionInput> vision_input;
  std::function<void(const engine::GenerationRequest&)> on_prepare;

 private:
  struct Submitted {
    engine::GenerationRequest request;
    Listener listener;
  };

  Submitted wait_for(RequestId id);

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Submitted> submitted_;
  std::set<RequestId> cancelled_;
  std::optional<std::string> fault_;
};

// The small tokenizer and template, in which an id below 256 is that byte, over a scripted engine.
struct ScriptedModel {
  ScriptedModel();

  text::Tokenizer tokenizer;
  text::ChatTemplate chat_template;
  ScriptedGenerator engine;
  ServedModel served;
};

// An update of these tokens, with no scores.
engine::GenerationUpdate update_of(const std::vector<TokenId>& tokens, std::optional<engine::FinishReason> finish = {});

}  // namespace sluice::api
