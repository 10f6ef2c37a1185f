#include <dtensor/core/box.ipp>
#include <dtensor/core/dtype.ipp>
#include <dtensor/core/fingerprint.ipp>
#include <dtensor/core/format.ipp>
#include <dtensor/core/host_tensor.ipp>
#include <dtensor/core/scalar.ipp>
#include <dtensor/core/shape.ipp>
