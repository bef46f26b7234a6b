"""What a model is scored by: losses, metrics, class weights and the meaning of its outputs."""
