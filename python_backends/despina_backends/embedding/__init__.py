"""Models that give one row of numbers for a text or a pair: embedders, rerankers and classifiers."""
