#include <dtensor/graph/primitives/einsum.ipp>
#include <dtensor/graph/primitives/index.ipp>
#include <dtensor/graph/primitives/linalg.ipp>
#include <dtensor/graph/primitives/sort.ipp>
