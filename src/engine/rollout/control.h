#pragma once

// What an operator, or a trainer, may do to a running engine. Any thread may call these, and most of them wait.

#include <memory>
#include <span>
#include <string>

#include "base/error.h"
#include "engine/generator.h"

namespace sluice::engine {

// What becomes of the requests in progress. New ones wait in every case.
enum class PauseMode { kAbort, kWait, kKeep };

// Requests in progress still use the adapters whose slots a new one could take.
class NoFreeSlot : public Error {
 public:
  using Error::Error;
};

class Control {
 public:
  virtual ~Control() = default;

  // `source` is a PEFT folder. Throws an Error that names the cause, and then nothing has changed.
  virtual std::shared_ptr<const Adapter> load_adapter(const std::string& source) = 0;

  virtual void pause(PauseMode mode) = 0;
  virtual void resume() = 0;
  virtual bool is_paused() const = 0;
  // Ends the requests with these labels, or all if there are none, and returns how many. They keep their tokens.
  virtual int abort(std::span<const std::string> labels) = 0;
  // No later request finds what an earlier one cached.
  virtual void reset_prefix_cache() = 0;

  // Pauses, with kAbort or kWait, and frees the model and its caches. Adapters move to host memory.
  virtual void sleep(PauseMode mode) = 0;
  // Loads the model again if it sleeps, and resumes. If it throws, the model sleeps on.
  virtual void wake_up() = 0;
};

}  // namespace sluice::engine
