#pragma once
#include <dtensor/function/explain.hpp>
#include <dtensor/tensor/traced_call.hpp>
#include <set>

namespace dtensor::detail {

DTENSOR_INLINE bool& is_strict() { return call_settings().strict; }

DTENSOR_INLINE Report explain_function(FunctionState& function, CallInputs& inputs, FunctionBody body) {
  const std::shared_ptr<const TracedCall> call = plan_function(function, inputs, body);
  std::set<const Storage*> seen;
  std::vector<bool> aliases;
  for (const Trace::Input& input : call->inputs) {
    const AnyTensor& tensor = input.operand >= 0 ? *inputs.operands[input.operand].tensor : input.tensor;
    const Storage* storage = tensor.has_value() ? state_of(tensor).storage.get() : nullptr;
    aliases.push_back(storage != nullptr && !seen.insert(storage).second);
  }
  return report_of(call->executable->plan, aliases);
}

}  // namespace dtensor::detail
