#pragma once

// What every route does before and after it reads a body's fields.

#include <string>
#include <string_view>

#include "api/endpoints.h"
#include "api/request/field.h"

namespace sluice::api {

// Parses the body, reserving the request's memory as it goes.
Field open_body(const ApiRequest& request);
// Once every field has been read: logs those that nothing asked for. `api` names the wire format.
void close_body(const ApiRequest& request, const Field& body, std::string_view api);

// Throws a 404 unless it names the model or an adapter, which is then returned.
NamedAdapter check_model_name(const std::string& name, const ServedModel& model);
// The same for a body, which may also name none.
NamedAdapter check_model_name(const Field& body, const ServedModel& model);

// The request's key and its `cache_salt` as one value. Whatever is cached from a prompt is shared only between
// requests for which this is the same.
std::string read_cache_salt(const Field& body, const ApiRequest& request);

}  // namespace sluice::api
