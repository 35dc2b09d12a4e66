#include "server/body_budget.h"

#include <fmt/format.h>

#include <utility>

#include "api/errors.h"

namespace sluice {

void BodyBudget::Share::grow_to(size_t bytes) {
  if (bytes <= kSmallBodyBytes || bytes <= bytes_) return;
  const size_t added = bytes - std::exchange(bytes_, bytes);
  if (budget_.used_.fetch_add(added) + added <= budget_.most_) return;
  budget_.used_ -= std::exchange(bytes_, 0);
  throw ApiError(
      429, fmt::format("the requests in progress fill the server's {}; try again later", format_bytes(budget_.most_)),
      "server_busy");
}

}  // namespace sluice
