"""Running real inputs through a model, to choose its precisions or to save them."""
