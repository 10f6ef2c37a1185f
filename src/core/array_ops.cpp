#include <dtensor/graph/primitives/creation.ipp>
#include <dtensor/graph/primitives/derivatives.ipp>
#include <dtensor/graph/primitives/elementwise.ipp>
#include <dtensor/graph/primitives/random.ipp>
#include <dtensor/graph/primitives/reduce.ipp>
#include <dtensor/graph/primitives/reshape.ipp>
#include <dtensor/graph/primitives/scan.ipp>
#include <dtensor/graph/primitives/slice.ipp>
