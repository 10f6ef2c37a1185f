#include <dtensor/sharding/tensorflow_text.ipp>
#include <dtensor/sharding/xla_text.ipp>
