"""Records in, findings out, one file a kind. No torch, no processes, no widgets."""
