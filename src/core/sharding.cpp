#include <dtensor/sharding/layout.ipp>
#include <dtensor/sharding/memory_order.ipp>
#include <dtensor/sharding/mesh.ipp>
#include <dtensor/sharding/tiling.ipp>
#include <dtensor/sharding/transfer.ipp>
