#include <dtensor/function/map_shards.ipp>
#include <dtensor/function/split.ipp>
#include <dtensor/graph/primitives/shards.ipp>
