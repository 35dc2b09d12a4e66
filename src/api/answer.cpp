#include "api/answer.h"

#include <utility>

namespace sluice {
namespace {

class ReadyAnswer final : public Answer {
 public:
  ReadyAnswer(int status, std::string body, std::string summary)
      : status_(status), body_(std::move(body)), summary_(std::move(summary)) {}

  bool streamed() const override { return false; }
  AnswerPart take() override { return {.bytes = std::move(body_), .last = true, .status = status_}; }
  AnswerPart fail(const ApiError& error) override {
    summary_ = error_summary(error);
    return {.bytes = error_body(error), .last = true, .status = error.status()};
  }
  std::string summary() const override { return summary_; }

 private:
  int status_;
  std::string body_;
  std::string summary_;
};

}  // namespace

std::unique_ptr<Answer> json_answer(std::string body) {
  return std::make_unique<ReadyAnswer>(200, std::move(body), "");
}

std::unique_ptr<Answer> error_answer(const ApiError& error) {
  return std::make_unique<ReadyAnswer>(error.status(), error_body(error), error_summary(error));
}

}  // namespace sluice
