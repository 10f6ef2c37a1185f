#include <dtensor/sharding/tensorflow_text.ipp>
