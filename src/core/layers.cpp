#include <dtensor/graph/primitives/attention.ipp>
#include <dtensor/graph/primitives/convolution.ipp>
#include <dtensor/graph/primitives/nn.ipp>
#include <dtensor/graph/primitives/sliding.ipp>
