#include <dtensor/train/embedding_table.ipp>
#include <dtensor/train/gradients.ipp>
#include <dtensor/train/optimizer.ipp>
#include <dtensor/train/pipeline.ipp>
#include <dtensor/train/update_rules.ipp>
