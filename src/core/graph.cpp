#include <dtensor/graph/gradient.ipp>
#include <dtensor/graph/graph.ipp>
#include <dtensor/graph/primitives/structure.ipp>
