#include <dtensor/function/inspection.ipp>
#include <dtensor/graph/argument_spec.ipp>
#include <dtensor/ops/shape_of.ipp>
#include <dtensor/tensor/placeholder.ipp>
#include <dtensor/tensor/sequences.ipp>
