// Every suite that dtensor-conformance knows.
#pragma once
#include "conformance/corpus.hpp"

namespace dtensor::conformance {

/// uneven.jsonl.
Suite uneven_suite();

}  // namespace dtensor::conformance
