// Every definition of dtensor::core, for use without the compiled library.
#pragma once
#include <dtensor/core/box.ipp>
#include <dtensor/core/dtype.ipp>
#include <dtensor/core/fingerprint.ipp>
#include <dtensor/core/host_tensor.ipp>
#include <dtensor/core/shape.ipp>
#include <dtensor/graph/graph.ipp>
#include <dtensor/graph/primitives/structure.ipp>
#include <dtensor/sharding/layout.ipp>
#include <dtensor/sharding/memory_order.ipp>
#include <dtensor/sharding/mesh.ipp>
#include <dtensor/sharding/tiling.ipp>
#include <dtensor/tensor/tree.ipp>
