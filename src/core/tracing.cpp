#include <dtensor/function/grad.ipp>
#include <dtensor/tensor/call.ipp>
#include <dtensor/tensor/resource.ipp>
#include <dtensor/tensor/trace.ipp>
#include <dtensor/tensor/tree.ipp>
