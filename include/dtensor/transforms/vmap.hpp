// Turns a graph for one example into one for a batch of them.
#pragma once
#include <dtensor/graph/graph.hpp>

namespace dtensor::detail {

/// `outputs`, with a new first axis where they differ between examples, given the `batches` of `size` examples of
/// `inputs`, which nothing else may stand for.
Batching batch_values(ValueSpan inputs, ValueSpan batches, ValueSpan outputs, std::int64_t size);

}  // namespace dtensor::detail
