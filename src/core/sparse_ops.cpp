#include <dtensor/graph/entries.ipp>
#include <dtensor/graph/primitives/embedding.ipp>
#include <dtensor/graph/primitives/sparse.ipp>
#include <dtensor/graph/primitives/sparse_product.ipp>
#include <dtensor/graph/workbench.ipp>
