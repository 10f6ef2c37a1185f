#pragma once
#include <dtensor/runtime/backend.hpp>

namespace dtensor::backend {

DTENSOR_INLINE void rethrow_from_task(const Step& step, DeviceId device) {
  device += step.first_device;
  try {
    throw;
  } catch (const Error& error) {
    throw Error(error.code(), "{} on device {}: {}", step.op, device, error.what());
  } catch (const std::bad_alloc&) {
    throw Error(ErrorCode::out_of_memory, "{} on device {}: out of memory. Use smaller shards.", step.op, device);
  } catch (const std::exception& error) {
    throw Error(ErrorCode::device_failure, "{} on device {}: {}", step.op, device, error.what());
  } catch (...) {
    throw Error(ErrorCode::device_failure, "{} on device {}: unknown exception", step.op, device);
  }
}

}  // namespace dtensor::backend
