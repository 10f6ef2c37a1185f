#include <dtensor/graph/kernel.ipp>
#include <dtensor/runtime/backend.ipp>
#include <dtensor/runtime/engine.ipp>
#include <dtensor/tensor/apply.ipp>
#include <dtensor/tensor/data.ipp>
#include <dtensor/tensor/strided_array.ipp>
#include <dtensor/tensor/tensor.ipp>
